"""The policy handle, the tool loop and the episode runner."""
