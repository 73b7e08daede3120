"""Draft heads that run on llama.cpp's own graphs: EAGLE-3 and multi-token prediction (MTP)."""
