"""What VeOmni, Automodel and TorchTitan have in common: each wraps transformers' model in FSDP2 units of its choice.

They get the model without its values, so it is never whole on a device, and each rank then reads its own part.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate

from strop.errors import InputError
from strop.learning.fsdp import FsdpRank, Root, own_part
from strop.learning.rank import Job
from strop.models.critic import ValueModel
from strop.models.loading import files


class WrappedRank(FsdpRank):
    @classmethod
    def check(cls, job: Job) -> None:
        if job.ranks < 2:
            raise InputError(f"learner: {job.settings.use} shards over ranks. Set cluster.learners to 2 or more")
        if job.config.model_type in files.WITH_VISION or job.config.get_text_config() is not job.config:
            raise InputError(
                f"learner: {job.settings.use} does not take a {job.config.model_type} model, whose vision tower ranks "
                "would run a different number of times. Set learner=native"
            )

    @abstractmethod
    def _wrap(self, network: nn.Module) -> nn.Module:
        """Returns the outermost unit, whose `forward` must be `Root`'s, as the network's is."""

    def _shard(self) -> nn.Module:
        model, network = self._model, self._model.network
        if isinstance(model, ValueModel):
            network.value_head = model.head
        values = {name: each.detach() for name, each in network.named_parameters()}
        buffers = dict(network.named_buffers(remove_duplicate=False))
        for parameter in network.parameters():
            empty = torch.empty_like(parameter, dtype=self._stored_dtype(parameter), device="meta")
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
        network.forward = Root.forward
        root = self._wrap(network)
        root.to_empty(device="cpu" if self._settings.offload else model.device)
        with torch.no_grad():
            for name, parameter in network.named_parameters():
                parameter.to_local().copy_(values[name][own_part(parameter)])
        for name, buffer in buffers.items():
            owner, _, own_name = name.rpartition(".")
            setattr(network.get_submodule(owner), own_name, buffer)
        self._head = network.get_output_embeddings()
        model.project = partial(_project, self._head)
        return root

    def _inside_root(self, work: Callable[[], Tensor]) -> Tensor:
        """The head may be in a unit of its own. That is entered once a pass, however many chunks a rank then has."""
        is_a_unit = isinstance(self._head, FSDPModule)

        def with_head() -> Tensor:
            hidden = work()
            if is_a_unit:
                self._head(hidden[:1].detach())
            return hidden

        hidden = super()._inside_root(with_head)
        for unit in (self._root, self._head) if is_a_unit else (self._root,):
            unit.unshard()  # type: ignore[operator]
        return hidden


def _project(head: nn.Linear, states: Tensor) -> Tensor:
    """Past the head's hooks, which would run collectives for each chunk."""
    if not isinstance(head.weight, DTensor):
        return nn.functional.linear(states, head.weight, head.bias)
    shared = DTensor.from_local(states, head.weight.device_mesh, [Replicate()])
    return nn.functional.linear(shared, head.weight, head.bias).full_tensor()  # type: ignore[attr-defined,no-any-return]
