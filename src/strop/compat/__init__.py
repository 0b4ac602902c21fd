"""verl's and VerlTool's files, as they are. The core reaches this only through entry points, and never imports it."""
