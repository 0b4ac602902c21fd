"""Load balancing: which data-parallel ranks compute which episodes of a batch.

An episode goes to one rank, unless it is too long for one pass. Then it goes to a context-parallel group of 2, 4 or
more consecutive ranks. All ranks work through the episodes of one context-parallel size before those of the next, so
each size is balanced separately. This runs in the driver, and so reads only the lengths of segments, never their ids.
"""

from collections import defaultdict
from collections.abc import Sequence

from strop.episodes.episode import Episode

_MAX_IMBALANCE = 1.05
"""How far past the mean load a share may go in order to keep a task's episodes together."""

Shares = list[list[int]]
"""For each context-parallel group (at size 1, each data-parallel rank), the indices of its episodes in the batch."""


def assign_episodes(
    episodes: Sequence[Episode], data_parallel_size: int, micro_batch_tokens: int, max_context_size: int
) -> dict[int, Shares]:
    """Return the shares of a batch, by context-parallel size. An episode without sampled tokens is in none."""
    by_size = defaultdict(list)
    for index, episode in enumerate(episodes):
        if episode.sampled_tokens:
            by_size[_context_size(episode, micro_batch_tokens, max_context_size)].append(index)
    return {size: _balance(episodes, by_size[size], data_parallel_size // size) for size in sorted(by_size)}


def _context_size(episode: Episode, micro_batch_tokens: int, max_context_size: int) -> int:
    """Return how many ranks it takes to fit the episode's longest sequence into one pass."""
    longest = max(_path_tokens(episode, leaf) for leaf in episode.leaves)
    size = 1
    while longest > size * micro_batch_tokens and size < max_context_size:
        size *= 2
    return size


def _path_tokens(episode: Episode, leaf: int) -> int:
    return sum(len(segment.ids) for segment in episode.path(leaf))


def _balance(episodes: Sequence[Episode], indices: Sequence[int], share_count: int) -> Shares:
    """Divide these episodes into shares of about equal tokens: the largest first, each to the lightest share.

    The episodes of one task have a prompt in common, which is computed once in every share that has any of them. So
    they stay together, unless that would overload a share.
    """
    by_prompt = defaultdict(list)
    tokens_after_prompt = {}
    for index in indices:
        prompt, *later = episodes[index].segments
        by_prompt[episodes[index].group, len(prompt.ids)].append(index)
        tokens_after_prompt[index] = sum(len(segment.ids) for segment in later)

    def tokens_of(members: Sequence[int]) -> int:
        return sum(tokens_after_prompt[index] for index in members)

    tasks = [(prompt + tokens_of(members), prompt, members) for (_, prompt), members in by_prompt.items()]
    max_load = _MAX_IMBALANCE * sum(tokens for tokens, _, _ in tasks) / share_count
    loads = [0] * share_count
    shares: Shares = [[] for _ in range(share_count)]
    for task_tokens, prompt_tokens, members in sorted(tasks, reverse=True):
        if min(loads) + task_tokens <= max_load:
            parts = [members]
        else:
            parts = [[index] for index in sorted(members, key=tokens_after_prompt.__getitem__, reverse=True)]
        has_prompt: set[int] = set()
        for part in parts:
            with_prompt = [load if share in has_prompt else load + prompt_tokens for share, load in enumerate(loads)]
            lightest = with_prompt.index(min(with_prompt))
            has_prompt.add(lightest)
            loads[lightest] = with_prompt[lightest] + tokens_of(part)
            shares[lightest] += part
    return [sorted(share) for share in shares]
