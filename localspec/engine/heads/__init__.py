"""What heads need of llama.cpp: ggml graphs, contexts of their own, and the target's states."""
