"""Lets an agent that speaks a provider's API play episodes, with no change to its code."""
