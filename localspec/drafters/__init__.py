"""Drafters: one file for each method."""
