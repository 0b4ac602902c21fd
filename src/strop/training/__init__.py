"""The training loop, with its rollout queue, its update and its callbacks. Start at `loop.py`."""
