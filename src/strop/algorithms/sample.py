"""An episode as algorithms see it: numbers for each token that it is trained on, however often it forks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest

import torch
from torch import Tensor

from strop.episodes.episode import Episode

Tokens = Mapping[str, Tensor]
"""Named tensors with a row for each token."""


@dataclass(eq=False)
class Sample:
    episode: Episode
    reward: float
    """The episode's, with penalties."""
    token_rewards: Tensor
    """The same, on the tokens that earned it: a turn's on its last token, and the rest on the episode's last."""
    columns: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, episode: Episode) -> "Sample":
        assert episode.reward is not None
        sample = cls(episode, episode.reward, torch.zeros(episode.sampled_tokens, dtype=torch.float64))
        for end, reward in zip_longest(accumulate(len(turn.ids) for turn in episode.turns), episode.turn_rewards):
            sample.token_rewards[end - 1] = reward or 0.0
        sample.token_rewards[-1:] += episode.reward - sum(episode.turn_rewards)
        if len(logprobs := [value for turn in episode.turns for value in turn.logprobs]) == sample.length:
            sample.columns["sampler_logprob"] = torch.tensor(logprobs)
        return sample

    @property
    def length(self) -> int:
        return len(self.token_rewards)

    def penalize(self, penalty: float | Tensor) -> None:
        """A number goes on the last token."""
        self.token_rewards[0 if isinstance(penalty, Tensor) else -1 :] -= penalty
        self.reward -= float(torch.as_tensor(penalty, dtype=torch.float64).sum())


Groups = Sequence[Sequence[Sample]]


def joined(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """The columns that all of them have, end to end, and `episode`, which numbers them."""
    names = set.intersection(*(set(sample.columns) for sample in samples)) if samples else set()
    lengths = torch.tensor([sample.length for sample in samples], dtype=torch.int64)
    columns = {name: torch.cat([sample.columns[name] for sample in samples]) for name in sorted(names)}
    return columns | {"episode": torch.repeat_interleave(lengths)}


def hand_out(samples: Sequence[Sample], name: str, column: Tensor) -> None:
    """The reverse of `joined`. A sample that has the column keeps its own."""
    for sample, own in zip(samples, column.split([sample.length for sample in samples]), strict=True):
        sample.columns.setdefault(name, own)


def per_episode(values: Tensor, episode: Tensor, reduce: str) -> Tensor:
    """For each token, the `sum`, `mean` or `amax` over its episode."""
    return values.new_zeros(int(episode.max()) + 1).scatter_reduce(0, episode, values, reduce, include_self=False)[
        episode
    ]
