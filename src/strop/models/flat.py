"""The fallback for a model that cannot run over a token tree: its stock forward pass, one sequence at a time."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from strop.models.attention.layout import Attend, Branch, Compiled, States, cache_argument, depths


class FlatLayout:
    """Runs each branch as a whole sequence from its root. It is exact for any causal model, and shares no tokens."""

    compiled: Compiled = "no"

    def __init__(self, branches: Sequence[Branch], device: torch.device, states: States | None = None) -> None:
        """With `states`, a branch of one token continues from the cache that transformers made for its parent."""
        self.branches, self._states = branches, states
        self.positions = torch.from_numpy(depths(branches)).to(device)

    def at(self, layer: int) -> Attend:
        raise TypeError("the model's own attention runs")

    def hidden(self, trunk: Any, tensor: Callable[[Sequence[int]], Tensor]) -> Tensor:
        """Return the last layer's hidden state for each row. `tensor` puts token ids on the device."""
        states = self._states
        cache_name = cache_argument(type(trunk).forward)
        outputs = []
        for branch in self.branches if states is not None else _joined(self.branches):
            ids = branch.ids[: len(branch.path)]
            cache = {}
            if states and branch.rows == 1 and len(ids) > 1:
                parent_state = states.get(int(branch.path[-2]))
                if parent_state:
                    ids = ids[-1:]
                    cache = {cache_name: copy.deepcopy(parent_state[0])}
            output = trunk(tensor(ids)[None], use_cache=states is not None, **cache)
            outputs.append(output.last_hidden_state[0, -branch.rows :])
            if states is not None:
                states[int(branch.path[-1])] = {0: output[cache_name]}
        return torch.cat(outputs)


def _joined(branches: Sequence[Branch]) -> list[Branch]:
    """Merge each branch that continues the one before it into that one, so that their sequence is run only once."""
    joined: list[Branch] = []
    for branch in branches:
        if joined and len(branch.path) > branch.rows and branch.path[-branch.rows - 1] == joined[-1].path[-1]:
            branch = Branch(branch.path, joined.pop().rows + branch.rows, branch.ids)
        joined.append(branch)
    return joined
