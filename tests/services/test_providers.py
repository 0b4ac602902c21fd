"""What strop assumes of providers' APIs, against simulations of the answers that their docs describe."""

import asyncio
import contextlib

import pytest
from support.scripted import graded, toolbox_for, use
from support.servers import simulated

import strop
from strop import Episode, Outage
from strop.errors import RunError
from strop.services.http import HttpClient


def completion(**message):
    return {"choices": [{"message": message, "finish_reason": "stop"}]}


def test_a_judge_adapts_to_a_reasoning_model(caplog):
    def answer(request):
        if "max_tokens" in request.body:
            return 400, {"error": {"message": "Unsupported parameter: 'max_tokens' is not supported with this model."}}
        if "temperature" in request.body:
            return 400, {"error": {"message": "Unsupported value: 'temperature' does not support 0 with this model."}}
        return completion(content="Score: 7")

    with simulated(answer) as server:
        [episode] = graded({"use": "judge", "url": server.url, "model": "o"}, [Episode({"prompt": "?"}, reply="So.")])
    assert episode.reward == 0.7 and server.requests[-1].body["max_completion_tokens"] == 1024
    assert "takes no `temperature`" in caplog.text


def test_an_overloaded_provider_is_waited_for_and_one_without_credit_is_not():
    async def ask(url):
        async with contextlib.aclosing(HttpClient()) as http:
            return await http.ask(url, {}, timeout_s=5, is_provider=True)

    answers = [
        (503, "busy"),
        (529, "busy"),
        (503, "busy"),
        (503, "busy"),
        "fine",
        (429, {"code": "insufficient_quota"}),
    ]
    with simulated(lambda request: answers.pop(0)) as server:
        assert asyncio.run(ask(server.url)) == "fine"
        with pytest.raises(Outage, match="insufficient_quota"):
            asyncio.run(ask(server.url))
    assert len(server.requests) == 6


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_an_endpoint_gets_its_reasoning_back(recipe, field):
    async def agent(task, policy):
        first = await policy.chat(policy.prompt)
        await policy.chat([*policy.prompt, first, {"role": "user", "content": "Sure?"}])

    with simulated(lambda request: completion(content="Yes", **{field: "Hm"})) as server:
        strop.evaluate(recipe | {"agent": agent, "eval": {"endpoint": {"url": server.url, "model": "m"}}})
    assert server.requests[-1].body["messages"][1] == {"role": "assistant", "content": "Yes", field: "Hm"}


def test_a_name_that_is_too_long_is_not_a_full_context(recipe):
    refusal = 400, {"error": {"message": "Invalid 'tools[0].function.name': string too long."}}
    with simulated(lambda request: refusal) as server, pytest.raises(RunError, match="string too long"):
        strop.evaluate(recipe | {"eval": {"endpoint": {"url": server.url, "model": "m"}}})


def test_a_query_past_braves_limit_is_the_models_mistake(monkeypatch):
    monkeypatch.setenv("BRAVE_API_KEY", "key")
    with simulated(lambda request: (422, "too many words")) as server:
        toolbox = toolbox_for({"use": "web_search", "provider": "brave", "url": server.url})
        _, seen = use(toolbox, ("web_search", {"query": "a " * 51}))
    assert seen == [("error", "Error: a query has at most 50 words")] and not server.requests
