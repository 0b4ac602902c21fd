"""A batch's loss, from the last layer's states of its passes. Logits exist one small chunk at a time."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from strop.learning.learner import Batch, Loss
from strop.learning.outputs import Head, Outputs
from strop.learning.packing import MicroBatch
from strop.models.attention.layout import Indices
from strop.models.model import Model


class Scoring:
    """Collects each token's values over the passes of one batch."""

    def __init__(self, model: Model, temperature: float, batch: Batch, loss: Loss, shrink: int = 1) -> None:
        """Its chunks are `shrink` times smaller than the memory model allows."""
        self._most_rows = max(model.memory.head_rows // shrink, 1)
        self._model, self._temperature, self._loss = model, temperature, loss
        size = sum(episode.sampled_tokens for episode in batch.episodes)
        self._columns = {name: column.to(model.device) for name, column in batch.columns.items()}
        self._denominators = (torch.ones(size) if batch.denominators is None else batch.denominators).to(model.device)
        self.values: dict[str, Tensor] = defaultdict(lambda: torch.zeros(size, device=model.device))

    def add(self, hidden: Tensor, micro: MicroBatch, head: Head) -> Tensor | None:
        """Returns the gradient of `hidden`, if gradients are on. The head's own weights have got theirs by then."""
        backward = torch.is_grad_enabled()
        # The head's backward pass runs at once and stops here, which frees each chunk's logits.
        states = hidden.detach().requires_grad_(backward)
        for rows, targets, terms, row_of_term in self._chunks(micro):
            places = self._model.tensor(micro.places[terms])
            tokens = Outputs(self._model, head, self._temperature, states[rows], targets, row_of_term)
            tokens.update({name: column[places] for name, column in self._columns.items()})
            named = self._loss(tokens)
            del tokens
            if backward:
                (named["loss"] / self._denominators[places]).sum().backward()
            for name in named:
                self.values[name][places] = named[name].detach().float()
            del named
        if backward and not len(micro.rows):  # sharded ranks must all have a gradient for the head
            (0 * head(states[:1]).sum()).backward()
        return states.grad

    def _chunks(self, micro: MicroBatch) -> Iterator[tuple[Tensor, Tensor, Indices, Tensor]]:
        """Distinct pairs of a row and a target, the sampled tokens that they stand for, and which pair each one is."""
        model = self._model
        pairs, pair_of_term = np.unique(micro.rows * model.vocabulary + micro.targets, return_inverse=True)
        for chunk in np.array_split(np.arange(len(pairs)), -(-len(pairs) // self._most_rows)) if len(pairs) else ():
            terms = np.flatnonzero((pair_of_term >= chunk[0]) & (pair_of_term <= chunk[-1]))
            rows, targets = map(model.tensor, np.divmod(pairs[chunk], model.vocabulary))
            yield rows, targets, terms, model.tensor(pair_of_term[terms] - chunk[0])
