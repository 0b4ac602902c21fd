"""The recipe, and the loop that puts all parts together."""
