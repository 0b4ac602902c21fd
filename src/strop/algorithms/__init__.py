"""Credit and losses, as plain functions."""
