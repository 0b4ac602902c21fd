"""Reward functions: running them on finished episodes, and the built-in ones.

Start with `grader.py`. A `Grader` holds a `Reward` for each entry of the recipe's `reward`, and adds up their verdicts.
"""
