"""Forecasts how much of the KV cache a set of episodes will need at its peak.

Episodes grow at about the same rate and end at different lengths, so the peak is well below the sum of their final
sizes. Short ones finish first, so the mean of those that have finished says little of the rest. The Kaplan-Meier
estimate counts the running ones too, as longer than they are now.
"""

from collections.abc import Sequence

import numpy as np

_HORIZONS = 32
_DEVIATIONS = 3.0
"""Of margin. It is wide because the bet is made again whenever an episode ends."""


class Forecast:
    """All sizes are in tokens. An episode's growth is what it has added to its prompt."""

    def __init__(self, finished: Sequence[int], running: Sequence[int], most: float, overhead: int) -> None:
        """From episodes' growth. Until some end, all grow to `most`. Each takes an `overhead` while it runs."""
        growth = np.array([*finished, *running], dtype=float)
        order = np.argsort(growth, kind="stable")
        self._growths, has_ended = growth[order], order < len(finished)
        self._survival = np.concatenate([[1.0], np.cumprod(1 - has_ended / np.arange(len(growth), 0, -1))])
        self._most, self._overhead = max(most, growth.max(initial=1)), overhead
        self._mean, self._variance = self._use(np.array(running, dtype=float))
        self._of_new = self._use(np.zeros(1))

    def add_new_episode(self) -> None:
        self._mean, self._variance = self._mean + self._of_new[0], self._variance + self._of_new[1]

    @property
    def peak(self) -> float:
        """It is seldom exceeded."""
        return float((self._mean + _DEVIATIONS * np.sqrt(self._variance)).max())

    def _use(self, grown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of these episodes' use, in each stretch of the time ahead."""
        stretch = self._most / _HORIZONS
        starts = grown[:, None] + stretch * np.arange(_HORIZONS)
        is_running = self._reaches(starts) / np.maximum(self._reaches(starts[:, :1]), 1e-9) * (starts <= self._most)
        size = np.minimum(starts + stretch, self._most) + self._overhead
        return (is_running * size).sum(0), (is_running * (1 - is_running) * size**2).sum(0)

    def _reaches(self, growth: np.ndarray) -> np.ndarray:
        """The chance that an episode grows at least so far."""
        chance: np.ndarray = self._survival[np.searchsorted(self._growths, growth)]
        return chance
