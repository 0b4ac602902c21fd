"""Rollouts: the agents that play episodes, the `Policy` through which they sample, and the runner that grades them.

Start with `runner.py`, and then read `tool_loop.py` and `policy.py`.
"""
