"""The learner's end of weight sync: a `WeightStream` over one device's model, and one over a rank's shards."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from strop.learning.gathering import Gathering, Held, write_on_first_rank
from strop.models.model import Model
from strop.weight_sync.buckets import Bucket, Manifest


@dataclass(frozen=True)
class WholeWeights:
    """The trained weights of a model that is whole on one device."""

    model: Model
    bucket_bytes: int
    rank: int = 0

    @property
    def device(self) -> torch.device:
        return self.model.device

    def manifest(self) -> Manifest:
        parameters = self.model.named_parameters()
        sizes = [(name, parameter.numel()) for name, parameter in parameters.items() if parameter.requires_grad]
        return Manifest(sizes, self.model.dtype, self.bucket_bytes)

    def buckets(self, on_every_rank: bool = False) -> Iterator[Bucket]:
        parameters = self.model.named_parameters()
        for bucket in self.manifest().empty_buckets(self.device):
            bucket.copy_from(parameters)
            yield bucket

    def write_folder(self, folder: Path, untie_head: bool = False) -> None:
        self.model.export(folder, untie_head)


@dataclass(frozen=True)
class ShardedWeights:
    """The trained weights of a model whose shards the ranks gather, a bucket at a time."""

    model: Model
    names: list[str]
    gathering: Gathering
    held: Held

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def rank(self) -> int:
        return dist.get_rank()

    def manifest(self) -> Manifest:
        return self.gathering.manifest(self.names, self.model.dtype)

    def buckets(self, on_every_rank: bool = False) -> Iterator[Bucket]:
        return self.gathering.in_buckets(self.names, self.held, self.model.dtype, on_every_rank)

    def write_folder(self, folder: Path, untie_head: bool = False) -> None:
        tensors = self.gathering.whole(self.names, self.held, self.model.dtype)
        write_on_first_rank(tensors, lambda whole: self.model.write(folder, whole, self.model.dtype, untie_head))
