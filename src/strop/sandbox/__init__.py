"""Where a policy's code runs. Start with `sandbox.py`."""
