"""The built-in recipes, the functions that they name, and the starter project that `strop init` copies.

Users' recipes name these functions too, so their module paths and arguments are public.
"""
