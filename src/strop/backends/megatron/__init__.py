"""Megatron-Core: its GPT model, parallel groups, pipeline schedules and distributed optimizer, over token trees."""
