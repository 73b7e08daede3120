"""Keywords, flags and YAML, turned once into typed settings."""
