"""From messages to prompt text, and from token bytes to reply text."""
