"""The OpenAI-compatible HTTP server. Only `app.py` and what it imports need the `serve` extra."""
