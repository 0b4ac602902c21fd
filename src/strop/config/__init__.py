"""What a run is told and what follows from it: the recipe, its files and overrides, and the resolved `Plan`."""
