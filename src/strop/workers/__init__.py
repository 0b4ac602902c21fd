"""Loads the user's code, and runs it under limits: in worker processes that can be killed, or in the trainer."""
