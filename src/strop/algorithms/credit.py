"""Credit: from a group's rewards to each episode's advantage."""

import statistics
from collections.abc import Sequence


def grpo(rewards: Sequence[float]) -> list[float]:
    """Standard scores within the group. Ties get exactly zero, which rounding in the mean would not give them."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + 1e-6) for reward in rewards]
