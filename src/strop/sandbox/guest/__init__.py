"""The code that runs inside a sandbox. It may import only the standard library, and nothing else of strop."""
