"""Learned drafters: small networks that read the target's hidden states. One module for each method."""
