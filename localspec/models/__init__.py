"""Models by name: the registry, downloads, conversion, and the gate that judges a pair."""
