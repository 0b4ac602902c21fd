"""Tools: their schemas, their limits and the built-in ones."""
