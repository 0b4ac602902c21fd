"""The weight transports that `sampler.weight_sync` can name. To add one, subclass `WeightTransport` and list it."""

from typing import Any

from strop.errors import InputError, did_you_mean
from strop.weight_sync.interface import WeightTransport
from strop.weight_sync.transports.collective import CollectiveTransport
from strop.weight_sync.transports.disk import DiskTransport

TRANSPORTS: dict[str, type[WeightTransport[Any]]] = {
    "collective": CollectiveTransport,
    "disk": DiskTransport,
}


def find_transport(name: str, sampler: str) -> type[WeightTransport[Any]]:
    """Return the transport for `sampler.weight_sync` and `sampler.use`. `auto` is the first that fits."""
    receivers = "embedded" if sampler == "embedded" else "server"
    usable = {key: transport for key, transport in TRANSPORTS.items() if transport.receivers == receivers}
    if name == "auto":
        return next(iter(usable.values()))
    if name not in TRANSPORTS:
        raise InputError(f"sampler.weight_sync: there is no transport {name!r}. {did_you_mean(name, TRANSPORTS)}")
    if name not in usable:
        raise InputError(f"sampler.weight_sync: {name} cannot reach the sampler {sampler}. Use {' or '.join(usable)}.")
    return usable[name]
