"""Ray places and supervises processes, and does nothing else. Only this package imports it."""
