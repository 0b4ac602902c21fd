"""Forecasts how much of the KV cache a set of episodes will need at its peak.

Episodes grow at about the same rate and end at different lengths, so the peak is well below the sum of their final
sizes. Short ones finish first, so the mean of those that have finished says little of the rest. The Kaplan-Meier
estimate counts the running ones too, as censored: they will be at least as long as they are.
"""

from collections.abc import Sequence

import numpy as np

_HORIZONS = 32
"""Into how many intervals the time ahead is divided."""
_DEVIATIONS = 3.0
"""The safety margin, in standard deviations. It is wide because the bet is made again whenever an episode ends."""


class Forecast:
    """The expected use of the KV cache over the time ahead, beyond the episodes' prompts.

    All sizes are in tokens. An episode's growth is what it has added to its prompt.
    """

    def __init__(self, finished: Sequence[int], running: Sequence[int], max_growth: float, overhead: int) -> None:
        """Fit it to the growth of `finished` and `running` episodes.

        Until some have finished, all are expected to grow by `max_growth`. Each also takes `overhead` while it runs.
        """
        growth = np.array([*finished, *running], dtype=float)
        order = np.argsort(growth, kind="stable")
        self._growths = growth[order]
        has_ended = order < len(finished)
        self._survival = np.concatenate([[1.0], np.cumprod(1 - has_ended / np.arange(len(growth), 0, -1))])
        self._max_growth = max(max_growth, growth.max(initial=1))
        self._overhead = overhead
        self._mean, self._variance = self._usage(np.array(running, dtype=float))
        self._usage_of_new = self._usage(np.zeros(1))

    def add_new_episode(self) -> None:
        """Count in one more episode, which has not grown yet."""
        mean, variance = self._usage_of_new
        self._mean = self._mean + mean
        self._variance = self._variance + variance

    @property
    def peak(self) -> float:
        """A number of tokens that the episodes together will seldom exceed."""
        return float((self._mean + _DEVIATIONS * np.sqrt(self._variance)).max())

    def _usage(self, grown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of these episodes' use of the cache, in each interval ahead."""
        interval = self._max_growth / _HORIZONS
        starts = grown[:, None] + interval * np.arange(_HORIZONS)
        survives = self._reaches(starts) / np.maximum(self._reaches(starts[:, :1]), 1e-9)
        chance = np.where(starts <= self._max_growth, survives, 0.0)
        size = np.minimum(starts + interval, self._max_growth) + self._overhead
        return (chance * size).sum(0), (chance * (1 - chance) * size**2).sum(0)

    def _reaches(self, growth: np.ndarray) -> np.ndarray:
        """Return the chance that an episode grows at least so far."""
        chance: np.ndarray = self._survival[np.searchsorted(self._growths, growth)]
        return chance
