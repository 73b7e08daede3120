"""What `eagle3` and `mtp` share: both feed a token and a state to a graph of llama.cpp's."""
