"""Decoding: requests, their queue and slots, and the round that advances them."""
