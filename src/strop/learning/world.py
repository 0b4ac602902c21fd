"""The torch.distributed process groups of a sharded learner."""

from datetime import timedelta

import torch
import torch.distributed as dist

from strop.learning.learner import LearnerSettings
from strop.weight_sync.communicator import Rendezvous


class World:
    """One process's membership of the learner's process groups. The policy's rank and the critic's share it."""

    def __init__(self, rendezvous: Rendezvous, rank: int, device: torch.device, settings: LearnerSettings) -> None:
        self.size = rendezvous.size
        self.timeout = timedelta(seconds=rendezvous.timeout_s)
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            store = rendezvous.store()
            dist.init_process_group(backend, store=store, rank=rank, world_size=self.size, timeout=self.timeout)
        self.context_groups: dict[int, dist.ProcessGroup] = {}
        """By context-parallel size (2, 4, ...), the group of consecutive ranks that this one is in."""
        for power in range(1, settings.max_context_ranks.bit_length()):
            own_group, _ = dist.new_subgroups(2**power, timeout=self.timeout)
            self.context_groups[2**power] = own_group
