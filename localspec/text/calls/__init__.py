"""Tool calls: how each model family writes them, as a grammar and as a reader."""
