"""Registers a server with an sglang-router, for other clients. strop's own requests go to each server directly."""

import contextlib
from collections.abc import AsyncIterator

from strop.errors import Outage
from strop.services.http import HttpClient


@contextlib.asynccontextmanager
async def registered(http: HttpClient, router_url: str, server_url: str, timeout_s: float) -> AsyncIterator[None]:
    """Keep the server among the router's workers for the length of the block. One that is already there stays."""
    workers = (await http.ask(f"{router_url}/workers", timeout_s=timeout_s))["workers"]
    if any(worker["url"] == server_url for worker in workers):
        yield
        return
    added = await http.ask(f"{router_url}/workers", {"url": server_url, "worker_type": "regular"}, timeout_s=timeout_s)
    try:
        yield
    finally:
        with contextlib.suppress(Outage):
            await http.ask(f"{router_url}/workers/{added['worker_id']}", timeout_s=5, method="DELETE")
