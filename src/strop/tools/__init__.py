"""Tools that the policy can call: their schemas, their limits and the built-in ones.

Start with `toolbox.py`. A `Toolbox` holds a `Provider` for each entry of the recipe's `tools`, and opens them for one
episode at a time.
"""
