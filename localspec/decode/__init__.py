"""The decoding loop and the planner that decides what to draft."""
