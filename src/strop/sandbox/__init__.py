"""Sandboxes for the code that a policy writes: bubblewrap, SandboxFusion or none. `sandbox.py` has the interface."""
