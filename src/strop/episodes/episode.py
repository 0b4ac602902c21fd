"""An episode: an append-only tree of token segments, with the messages, tool calls and rewards that go with it.

Sampled ids are never decoded and encoded again; text is only a view. A rewritten history is a fork.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from strop.episodes.images import Image, with_patches

Author = Literal["prompt", "policy", "demonstration", "tool", "user", "template"]
StopReason = Literal["finished", "tool_ended", "max_turns", "max_tokens", "max_context", "outage"]
CallStatus = Literal["ok", "malformed", "error", "timeout", "memory", "limit", "outage"]
Message = dict[str, Any]


@dataclass(frozen=True)
class Route:
    """The experts that a sampler chose from position `start` on. Before it, they are as in the route before."""

    start: int
    experts: str = field(repr=False)
    """A `.npy` file, in base64."""


@dataclass(frozen=True)
class Segment:
    parent: int | None
    """The index of the segment that this one follows."""
    author: Author
    ids: tuple[int, ...]
    text: str = ""
    logprobs: tuple[float, ...] = ()
    """The sampler's, for each token of a policy segment."""
    versions: tuple[tuple[int, int], ...] = ()
    """Which weights sampled a policy segment, as (version, number of tokens) spans."""
    seconds: float = field(default=0.0, compare=False)
    """How long a turn took, with its wait for the sampler."""
    images: tuple[Image, ...] = ()
    """Those that its placeholders stand for, in order."""
    routes: tuple[Route, ...] = ()

    def __post_init__(self) -> None:
        sampled = len(self.ids) if self.author == "policy" else 0
        if not self.ids:
            raise ValueError("a segment needs at least one token")
        if len(self.logprobs) != sampled or sum(count for _, count in self.versions) != sampled:
            raise ValueError("each sampled token, and no other, needs a log-probability and a weight version")

    @property
    def is_turn(self) -> bool:
        """Whether it is trained on: the policy sampled it, or supervised data says that it should."""
        return self.author in ("policy", "demonstration")


@dataclass(frozen=True)
class Call:
    """What became of one tool call. A malformed one never ran."""

    tool: str
    status: CallStatus
    seconds: float = field(default=0.0, compare=False)
    truncated: bool = False
    id: str = field(default="", compare=False)
    """As its message has it."""


@dataclass
class Episode:
    task: dict[str, Any]
    """The whole data row."""
    messages: list[Message] = field(default_factory=list)
    """The conversation as it stood at the end, as OpenAI-style dicts."""
    reply: str = ""
    """The last turn's sampled text, without reasoning."""
    stop_reason: StopReason = "finished"
    reward: float | None = None
    """None after an outage."""
    reward_parts: dict[str, float] = field(default_factory=dict)
    turn_rewards: list[float] = field(default_factory=list)
    """How much of the reward each turn earned, as far as that is known. The rest is the whole episode's."""
    notes: dict[str, str] = field(default_factory=dict)
    """Text from rewards (such as the answer they extracted), and the cause of an outage."""
    calls: list[Call] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    step: int = 0
    group: int = 0
    """Episodes that sampled the same task together share this number; it is never taken from the data."""
    origin: str = ""
    """Where the row came from, such as `train.jsonl line 7`."""
    seconds: float = field(default=0.0, compare=False)
    """How long it was played for."""
    advantages: list[float] = field(default_factory=list)
    """Once it has been trained on: that of each token of its turns."""

    def append(self, segment: Segment) -> int:
        """Adds a segment and returns its index. Context that the tree already holds at that place is reused."""
        if segment.parent is None and segment.is_turn:
            raise ValueError("a policy segment needs a context")
        if segment.parent is not None and not 0 <= segment.parent < len(self.segments):
            raise ValueError(f"no segment {segment.parent} to follow")
        if not segment.is_turn and segment in self.segments:
            return self.segments.index(segment)
        self.segments.append(segment)
        return len(self.segments) - 1

    def path(self, leaf: int | None) -> list[Segment]:
        """The segments from the root to `leaf`."""
        path = []
        while leaf is not None:
            path.append(self.segments[leaf])
            leaf = path[-1].parent
        return path[::-1]

    def ids(self, leaf: int | None) -> list[int]:
        """As a model takes them, with patches for images."""
        return [token for segment in self.path(leaf) for token in with_patches(segment.ids, segment.images)]

    def follow(self, ids: list[int]) -> tuple[int | None, list[int]]:
        """The furthest segment to which `ids` lead from a root, and the ids that are left after it."""
        reach: dict[int | None, int] = {None: 0}
        for index, segment in enumerate(self.segments):
            if (start := reach.get(segment.parent)) is not None:
                own = list(with_patches(segment.ids, segment.images))
                if ids[start : start + len(own)] == own:
                    reach[index] = start + len(own)
        furthest = max(reach, key=reach.__getitem__)
        return furthest, ids[reach[furthest] :]

    @property
    def leaves(self) -> list[int]:
        parents = {segment.parent for segment in self.segments}
        return [index for index in range(len(self.segments)) if index not in parents]

    @property
    def turns(self) -> list[Segment]:
        """The policy's segments, in the order in which it sampled them."""
        return [segment for segment in self.segments if segment.is_turn]

    def turns_in_context(self) -> Iterator[tuple[list[int], Segment]]:
        """Each turn, after all ids from the root to its end."""
        return ((self.ids(index), segment) for index, segment in enumerate(self.segments) if segment.is_turn)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def flat_tokens(self) -> int:
        """The size of this episode as rows of an ordinary batch, one row for each branch."""
        return sum(len(segment.ids) for leaf in self.leaves for segment in self.path(leaf))

    @property
    def is_unplayed(self) -> bool:
        """Its agent has not asked for a turn."""
        return not self.turns and self.stop_reason == "finished"

    def has_tokens_of(self, version: int) -> bool:
        return any(own == version for turn in self.turns for own, _ in turn.versions)

    def reward_turn(self, turn: int, reward: float) -> None:
        self.turn_rewards += [0.0] * (turn + 1 - len(self.turn_rewards))
        self.turn_rewards[turn] += reward

    def mark_outage(self, cause: str) -> None:
        self.stop_reason, self.reward = "outage", None
        self.notes["outage"] = cause


def scored(episodes: Iterable[Episode]) -> list[Episode]:
    """The episodes that count: an outage stays out of every baseline, loss and mean."""
    return [episode for episode in episodes if episode.reward is not None]
