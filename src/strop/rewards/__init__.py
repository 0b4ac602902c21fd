"""Rewards: running them, and the built-in ones."""
