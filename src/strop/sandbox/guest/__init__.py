"""What runs inside a sandbox. It has only the standard library, and nothing else of strop."""
