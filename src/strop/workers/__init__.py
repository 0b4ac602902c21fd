"""Users' code: finding it, and running it in processes that can be killed."""
