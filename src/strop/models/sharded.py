"""A model under FSDP2. Every method is a collective: all ranks must call it, in the same order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from strop.models.model import Model
from strop.models.transfer import Piece, buckets, length


class _Root(nn.Module):
    """The embeddings and the head stay whole between forward and backward, so the head can run in chunks."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work().clone()  # FSDP warns of a view


class Sharding:
    def __init__(self, model: Model, mesh: DeviceMesh, offload: bool) -> None:
        """`model` is still as its files have it. It comes to the device a layer at a time, and is never whole there."""
        self.group, self._device, self._number = mesh.get_group("shard"), model.device, mesh.get_local_rank("shard")
        options: dict[str, Any] = {
            "mesh": mesh if mesh.size(0) > 1 else mesh["shard"],
            "mp_policy": MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(pin_memory=model.device.type == "cuda") if offload else OffloadPolicy(),
        }
        self._root: Any = _Root(model.modules())
        for layer in model.decoder_layers:  # not a vision tower's, which ranks run a different number of times
            fully_shard(_with_masters(layer, model.dtype), reshard_after_forward=True, **options)
        fully_shard(_with_masters(self._root, model.dtype), reshard_after_forward=False, **options)
        for module in self._root.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(model.device))
        self.parameters: dict[str, Any] = model.named_parameters()
        """The sharded ones. In a pass, the model's own are whole."""
        self.trained = [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return self._root(work)  # type: ignore[no-any-return]

    def reshard(self) -> None:
        """After a pass without a backward pass."""
        self._root.reshard()

    @torch.no_grad()
    def shards(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: self.parameters[name].to_local().detach() for name in names}

    def own_rows(self, name: str) -> slice:
        rows = self.parameters[name].shape[0]
        each = -(-rows // self.group.size())
        return slice(min(self._number * each, rows), min((self._number + 1) * each, rows))

    def gathered(
        self, shards: Mapping[str, Tensor], dtype: torch.dtype, bucket_bytes: int, on_all: bool
    ) -> Iterator[tuple[Tensor, list[Piece]]]:
        """Buckets of whole tensors, from `shards` that are laid out as the parameters of their names are.

        Each rank fills in its own elements, and they are added up: on the first rank, or on all.
        """
        sizes = [(name, self.parameters[name].numel()) for name in shards]
        for pieces in buckets(sizes, bucket_bytes // dtype.itemsize):
            bucket = torch.zeros(length(pieces), dtype=dtype, device=self._device)
            for piece in pieces:
                own, shape = shards[piece.name].reshape(-1), self.parameters[piece.name].shape
                first = self.own_rows(piece.name).start * shape[1:].numel()
                start, end = max(piece.start, first), min(piece.end, first + len(own))
                if start < end:
                    piece.of(bucket)[start - piece.start : end - piece.start] = own[start - first : end - first]
            dist.all_reduce(bucket, group=self.group) if on_all else dist.reduce(bucket, group=self.group, group_dst=0)
            yield bucket, pieces

    def whole(self, name: str, shard: Tensor, dtype: torch.dtype, bucket_bytes: int) -> Tensor:
        """In the first rank's main memory. The others get an empty tensor."""
        is_first = not self._number
        whole = torch.empty(self.parameters[name].shape if is_first else 0, dtype=dtype)
        for bucket, [piece] in self.gathered({name: shard}, dtype, bucket_bytes, on_all=False):
            if is_first:
                whole.view(-1)[piece.start : piece.end] = bucket
        return whole


def _with_masters(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter:  # and not yet sharded
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
    return module
