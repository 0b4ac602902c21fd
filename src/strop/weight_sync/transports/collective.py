"""Weight sync by a collective: the learner's rank 0 broadcasts buckets to embedded replicas, over NCCL or gloo.

A replica in a learner's own process is not in the broadcast. Its rank copies each bucket straight into it.
"""

import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch

from strop.errors import Outage
from strop.weight_sync.buckets import Manifest
from strop.weight_sync.communicator import Communicator, Rendezvous
from strop.weight_sync.interface import (
    EmbeddedReceiver,
    Parameters,
    TransportContext,
    WeightSource,
    WeightStream,
    WeightTransport,
)
from strop.workers.tasks import together

T = TypeVar("T")

_ATTEMPTS = 3
_RENDEZVOUS_TIMEOUT_S = 120.0


class CollectiveTransport(WeightTransport[EmbeddedReceiver]):
    """Broadcasts each version. One replica's death breaks the broadcast for all, so it is tried again without it."""

    receivers = "embedded"

    def __init__(self, source: WeightSource, context: TransportContext) -> None:
        super().__init__(source, context)
        self._rendezvous: dict[tuple[str, ...], Rendezvous] = {}
        """That of the last broadcast, under its replicas' names, so that the same members keep their communicator."""

    async def prepare(self, version: int) -> None:
        self._manifest, *_ = await self.source.with_weights(_manifest_of)

    async def deliver(self, replicas: Sequence[EmbeddedReceiver], version: int) -> dict[str, str]:
        lost: dict[str, str] = {}

        async def unless_lost(replica: EmbeddedReceiver, request: Callable[[], Awaitable[T]]) -> T | str | None:
            try:
                return None if replica.name in lost else await request()
            except Outage as outage:
                return lost.setdefault(replica.name, str(outage))

        colocated = {
            replica.colocated_rank: replica.local_parameters
            for replica in replicas
            if replica.colocated_rank is not None
        }
        for _ in range(_ATTEMPTS):
            await together(unless_lost(replica, replica.pause) for replica in replicas)
            members = [replica for replica in replicas if replica.colocated_rank is None and replica.name not in lost]
            rendezvous = self._rendezvous_of(members)
            sending = self.source.with_weights(partial(_send, rendezvous, colocated))
            receiving = together(
                unless_lost(
                    replica, partial(replica.with_parameters, partial(_receive, self._manifest, rendezvous, member))
                )
                for member, replica in enumerate(members, start=1)
            )
            sent, received = await together([sending, receiving])
            failure = next(filter(None, [*sent, *received]), None)
            if not failure:
                break
            self._rendezvous.clear()
        else:
            lost |= {replica.name: f"the weights do not reach it: {failure}" for replica in members}
        if self.context.release_communicators:
            closing = together(unless_lost(replica, partial(replica.with_parameters, _close)) for replica in members)
            await together([self.source.with_weights(_close), closing])
            self._rendezvous.clear()
        await together(unless_lost(replica, partial(replica.sync_weights, version)) for replica in replicas)
        return lost

    def _rendezvous_of(self, members: Sequence[EmbeddedReceiver]) -> Rendezvous:
        names = tuple(replica.name for replica in members)
        if names not in self._rendezvous:
            file = self.context.scratch / uuid.uuid4().hex
            self._rendezvous = {names: Rendezvous(str(file), len(names) + 1, _RENDEZVOUS_TIMEOUT_S)}
        return self._rendezvous[names]


# What follows runs in the learner's and the replicas' processes. `_send` and `_receive` return why they failed, if so.

_communicators: dict[torch.device, Communicator] = {}


def _communicator(device: torch.device) -> Communicator:
    return _communicators.setdefault(device, Communicator(device))


def _manifest_of(stream: WeightStream) -> Manifest:
    return stream.manifest()


def _send(
    rendezvous: Rendezvous, colocated: Mapping[int, Callable[[], Parameters]], stream: WeightStream
) -> str | None:
    local_parameters = colocated[stream.rank]() if stream.rank in colocated else None
    broadcasts = stream.rank == 0 and rendezvous.size > 1
    failure = None
    for bucket in stream.buckets(on_every_rank=bool(colocated)):
        if local_parameters:
            bucket.copy_into(local_parameters)
        if broadcasts and not failure:
            try:
                _communicator(stream.device).broadcast(bucket.values, rendezvous, 0)
            except RuntimeError as error:  # the other ranks go on gathering, and so must this one
                failure = str(error)
    return failure


def _receive(manifest: Manifest, rendezvous: Rendezvous, member: int, parameters: Parameters) -> str | None:
    device = next(iter(parameters.values())).device
    try:
        for bucket in manifest.empty_buckets(device):
            _communicator(device).broadcast(bucket.values, rendezvous, member)
            bucket.copy_into(parameters)
    except RuntimeError as error:
        return str(error)
    return None


def _close(end: WeightStream | Parameters) -> None:
    for communicator in _communicators.values():
        communicator.close()
