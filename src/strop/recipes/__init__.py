"""Built-in recipes and the starter project."""
