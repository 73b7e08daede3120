"""Chooses a smaller vocabulary for a draft model, from the replies of one domain."""
