"""The exact path for any causal model: its stock forward pass, one sequence at a time."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from strop.models.attention.layout import Attend, Branch, Compiled, States, cache_argument, depths


class Flat:
    compiled: Compiled = "no"

    def __init__(self, branches: Sequence[Branch], device: torch.device, states: States | None = None) -> None:
        """With `states`, a branch of one token goes on from transformers' own cache."""
        self.branches, self._states = branches, states
        self.positions = torch.from_numpy(depths(branches)).to(device)

    def at(self, layer: int) -> Attend:
        raise TypeError("the model's own attention runs")

    def hidden(self, trunk: Any, tensor: Callable[[Sequence[int]], Tensor]) -> Tensor:
        states, name, outputs = self._states, cache_argument(type(trunk).forward), []
        for branch in self.branches if states is not None else _joined(self.branches):
            ids, cache = branch.ids[: len(branch.path)], {}
            if states and branch.rows == 1 and len(ids) > 1 and (known := states.get(int(branch.path[-2]))):
                ids, cache = ids[-1:], {name: copy.deepcopy(known[0])}
            output = trunk(tensor(ids)[None], use_cache=states is not None, **cache)
            outputs.append(output.last_hidden_state[0, -branch.rows :])
            if states is not None:
                states[int(branch.path[-1])] = {0: output[name]}
        return torch.cat(outputs)


def _joined(branches: Sequence[Branch]) -> list[Branch]:
    """One that goes on from the one before takes its place."""
    joined: list[Branch] = []
    for branch in branches:
        if joined and len(branch.path) > branch.rows and branch.path[-branch.rows - 1] == joined[-1].path[-1]:
            branch = Branch(branch.path, joined.pop().rows + branch.rows, branch.ids)
        joined.append(branch)
    return joined
