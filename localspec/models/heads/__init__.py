"""Learned drafters on disk: their published checkpoints, and the GGUF files made from them."""
