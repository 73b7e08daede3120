"""Converts Hugging Face safetensors checkpoints to GGUF, with numpy alone."""
