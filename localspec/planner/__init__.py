"""What to draft."""
