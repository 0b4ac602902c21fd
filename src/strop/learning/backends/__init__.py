"""Learner back ends that are built on other projects' packages. The core finds them by entry point, and imports none.

Megatron-Core implements the whole protocol of `strop.learning.backend`. The others are sharding plans for FSDP2.
"""
