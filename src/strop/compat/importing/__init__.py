"""`strop import-verl`: from a launch script, by way of its overrides, to a recipe."""
