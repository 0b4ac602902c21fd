import asyncio
import contextlib

import pytest
from support.servers import closed_port, simulated

from strop import Outage
from strop.services.http import HttpClient

BUSY, DOWN = (429, "busy"), (503, "down")


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would have slept between attempts, with its random factors at their largest."""
    seconds = []
    sleep = asyncio.sleep

    async def record(delay):
        if delay:
            seconds.append(round(delay, 6))
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record)
    monkeypatch.setattr("random.uniform", lambda low, high: high)
    return seconds


def ask(url, timeout_s=10, **options):
    async def main():
        async with contextlib.aclosing(HttpClient()) as http:
            return await http.ask(url, {}, timeout_s=timeout_s, **options)

    return asyncio.run(main())


def answering(*answers, **options):
    remaining = iter(answers)
    return simulated(lambda request: next(remaining), **options)


def test_a_busy_service_is_waited_for_as_it_asks_and_uses_up_no_attempt(waits):
    with answering(DOWN, BUSY, BUSY, BUSY, DOWN, "done", retry_after="2") as server:
        assert ask(server.url) == "done"
    assert waits == [0.3, 3, 3, 3, 0.9]


@pytest.mark.parametrize(
    ("answer", "options", "attempts", "message"),
    [
        (DOWN, {}, 3, "answered 503"),
        (DOWN, {"repeatable": False}, 1, "answered 503"),
        ((404, "nothing"), {}, 1, "answered 404"),
        (BUSY, {}, 1, "answered 429"),
    ],
)
def test_a_failure_is_tried_again_only_where_that_is_safe_and_may_help(waits, answer, options, attempts, message):
    with answering(*[answer] * 3, "late", retry_after="3600") as server, pytest.raises(Outage, match=message):
        ask(server.url, **options)
    assert len(server.requests) == attempts


def test_a_request_that_timed_out_is_not_sent_again(waits):
    with simulated(lambda request: None) as server, pytest.raises(Outage, match="no answer within"):
        ask(server.url, timeout_s=0.05)
    assert not waits


def test_a_request_that_cannot_have_run_is_sent_again_even_if_it_is_not_repeatable(waits):
    with closed_port() as url, pytest.raises(Outage, match="cannot be reached"):
        ask(url, repeatable=False)
    assert waits == [0.3, 0.9]
