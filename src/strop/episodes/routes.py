"""The experts that a sampler chose, as (position, layer, choice) for every token that it had read when it sampled.

New weights make a sampler read its context again, and choose anew. So a turn has a route for each stretch that was
sampled in one go, and stores it from where it departs from the one before.
"""

import base64
import io
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from strop.episodes.episode import Route, Segment

Choices = NDArray[np.unsignedinteger]


def tidy(choices: NDArray[np.integer]) -> Choices:
    """The order of a token's experts means nothing, and must not keep two tokens from merging."""
    return np.sort(choices, -1).astype(np.min_scalar_type(int(choices.max(initial=0))))


def decoded(text: str) -> Choices:
    choices: Choices = np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
    return choices


def along(path: Sequence[Segment]) -> Iterator[Choices]:
    """Each route on the way from a root, whole."""
    whole = None
    for route in (route for segment in path for route in segment.routes):
        own = decoded(route.experts)
        yield (whole := own if whole is None else np.concatenate([whole[: route.start], own]))


def stored(routes: Sequence[Choices], path: Sequence[Segment]) -> tuple[Route, ...]:
    """For a turn that follows `path`."""
    short, before = [], None
    for before in along(path) if routes else ():  # noqa: B007
        pass
    for whole in routes:
        known = whole[:0] if before is None else before[: len(whole)]
        start = int(np.r_[(known != whole[: len(known)]).any((1, 2)), True].argmax())
        np.save(file := io.BytesIO(), whole[start:])
        short.append(Route(start, base64.b64encode(file.getvalue()).decode()))
        before = whole
    return tuple(short)
