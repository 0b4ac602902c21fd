"""A process group apart from the learner's own, in which one process broadcasts to the others."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Rendezvous:
    """How the `size` members of a process group find each other: through a shared file, which needs no port."""

    file: str
    size: int
    timeout_s: float

    def store(self) -> Any:
        """Open the group's `torch.distributed` store."""
        store = dist.FileStore(self.file, self.size)  # type: ignore[attr-defined]
        store.set_timeout(timedelta(seconds=self.timeout_s))
        return store


class Communicator:
    """One member's end of a broadcast group: NCCL on a GPU, else gloo. It is kept while the rendezvous is the same."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rendezvous: Rendezvous | None = None
        self._group: Any = None

    def broadcast(self, values: Tensor, rendezvous: Rendezvous, member: int) -> None:
        """Send `values` if this is member 0, and else fill them. It raises a RuntimeError if a member is lost."""
        try:
            if rendezvous != self._rendezvous:
                self._join(rendezvous, member)
            self._group.broadcast(values, 0).wait()
        except RuntimeError:
            self.close()  # so that the others fail too, and do not wait
            raise

    def close(self) -> None:
        """Leave the group, and free its memory."""
        group, self._group, self._rendezvous = self._group, None, None
        if group and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
            group.abort()

    def _join(self, rendezvous: Rendezvous, member: int) -> None:
        self.close()
        store = rendezvous.store()
        store.set(f"present {member}", "")  # NCCL would wait without end for a member that has died
        store.wait([f"present {other}" for other in range(rendezvous.size)])
        group_class: Any = dist.ProcessGroupNCCL if self._device.type == "cuda" else dist.ProcessGroupGloo
        self._group = group_class(store, member, rendezvous.size, timedelta(seconds=rendezvous.timeout_s))
        self._rendezvous = rendezvous
