"""Megatron-Core: its GPT model, parallel groups, pipeline schedules and distributed optimizer, over token trees."""

import warnings

# Each rank would print a dozen of these, about parts that strop does not use.
warnings.filterwarnings("ignore", ".*(not installed. Falling back|full scope is deprecated)", module=r"megatron\.")
