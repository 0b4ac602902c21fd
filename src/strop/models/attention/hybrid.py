"""Linear attention over a token tree, for models that mix it with full attention.

Linear attention has no mask to set, so each branch continues from a copy of its parent's recurrent state. The tree is
cut into runs, which end wherever another run begins. Runs of one length and one generation form a wave, which goes
through the model's own layer as a batch.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from strop.models.attention.blocks import BlockLayout, Store
from strop.models.attention.layout import Branch, States, cache_argument

_State = tuple[Tensor, Tensor]
"""One layer's state: the convolution's last inputs, and the recurrent state."""


@dataclass(frozen=True)
class _Run:
    """Consecutive rows with no fork between them. `parent` and `last` are entries of a path."""

    rows: range
    parent: int | None
    """The token before its first row, or None at a root."""
    last: int


class _Carried(LinearAttentionLayer):
    """transformers' cache for one layer, which carries a wave's states into the layer and out of it."""

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **kwargs: Any) -> Any:
        """Replace the state. Updating it in place would break the backward pass."""
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


def mixer_of(layer: nn.Module) -> nn.Module | None:
    """Return a decoder layer's linear-attention module, if it has one."""
    return getattr(layer, "linear_attn", None)


def mix(mixer: nn.Module, hidden_states: Tensor, *_: Any, attend: Any, **__: Any) -> Tensor:
    """Stand in for a linear-attention module's `forward`, and hand its work to the layout."""
    return attend(mixer, hidden_states[0])[None]  # type: ignore[no-any-return]


class HybridLayout(BlockLayout):
    """The layout for a model whose `recurrent` layers use linear attention, and the others full attention."""

    def __init__(
        self,
        branches: Sequence[Branch],
        device: torch.device,
        recurrent: Collection[int],
        store: Store | None = None,
        states: States | None = None,
    ) -> None:
        """A branch starts at a root, in this pass, or from one of `states`, which gets the state after each run."""
        super().__init__(branches, device, store)
        self._recurrent, self._states = recurrent, states
        self._waves = _waves(branches, keeps_states=states is not None)
        order = [row for wave in self._waves for run in wave for row in run.rows]
        self._in_waves = torch.tensor(order, device=device)
        self._in_rows = self._in_waves.argsort()

    def at(self, layer: int) -> Any:
        return partial(self._mix, layer) if layer in self._recurrent else super().at(layer)

    def _mix(self, layer: int, mixer: nn.Module, hidden: Tensor) -> Tensor:
        forward = type(mixer).forward
        kept = self._states or {}
        after: dict[int, _State] = {}
        outputs = []
        sizes = [len(wave) * len(wave[0].rows) for wave in self._waves]
        for wave, inputs in zip(self._waves, hidden.index_select(0, self._in_waves).split(sizes), strict=True):
            carried = _Carried()
            before = [after.get(run.parent) or kept[run.parent][layer] for run in wave if run.parent is not None]
            if before:
                last_inputs, states = map(torch.stack, zip(*before, strict=True))
                carried.update_conv_state(last_inputs)
                carried.update_recurrent_state(states)
            cache = {cache_argument(forward): Cache(layers=[carried] * (layer + 1))}
            outputs.append(forward(mixer, inputs.unflatten(0, (len(wave), -1)), **cache).flatten(0, 1))
            ends: Any = zip(carried.conv_states[0], carried.recurrent_states[0], strict=True)  # type: ignore[arg-type]
            after |= {run.last: end for run, end in zip(wave, ends, strict=True)}
        if self._states is not None:
            for place, state in after.items():  # a view would keep the whole wave's alive
                self._states.setdefault(place, {})[layer] = tuple(tensor.clone() for tensor in state)
        return torch.cat(outputs).index_select(0, self._in_rows)


def _waves(branches: Sequence[Branch], keeps_states: bool) -> list[list[_Run]]:
    """Cut the branches into runs, and group those into waves. A run's parent is always in an earlier wave."""
    forks = {int(branch.path[-branch.rows - 1]) for branch in branches if len(branch.path) > branch.rows}
    if keeps_states:  # another sample of a prompt needs the output of its last token, and so the state before that
        forks |= {int(branch.path[-2]) for branch in branches if branch.rows > 1}
    waves = defaultdict(list)
    generations: dict[int | None, int] = {}
    row = 0
    for branch in branches:
        parent = int(branch.path[-branch.rows - 1]) if len(branch.path) > branch.rows else None
        places = branch.path[-branch.rows :].tolist()
        cuts = [0, *(count for count, place in enumerate(places[:-1], 1) if place in forks), branch.rows]
        for start, end in pairwise(cuts):
            run = _Run(range(row + start, row + end), parent, places[end - 1])
            generations[run.last] = generation = generations.get(parent, 0) + 1
            waves[generation, end - start, parent is None].append(run)
            parent = run.last
        row += branch.rows
    return [waves[key] for key in sorted(waves)]
