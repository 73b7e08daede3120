"""Medusa, MLP speculator and EAGLE networks, as ggml graphs that run on our kernels."""
