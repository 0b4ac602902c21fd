"""What the gateway adds to a request, and whether many episodes at once keep apart.

The gateway, its HTTP, the tokenizer and the template are real. The sampler is a simulation that takes no time, so all
that is measured is overhead. Its peers are `policy.chat`, which is the same turn without HTTP, and a bare server.

    python benchmarks/gateway.py [--episodes 1000]
"""

import argparse
import asyncio
import contextlib
import re
import statistics
import time

import aiohttp
from starlette.responses import JSONResponse
from transformers import AutoTokenizer

from strop.agents.agent import find_agent
from strop.agents.episode_limits import EpisodeLimits
from strop.agents.runner import Runner
from strop.agents.settings import AgentSettings
from strop.chat.chat import Chat
from strop.chat.settings import ChatSettings
from strop.data.tasks import Task
from strop.rewards.grader import Grader
from strop.rewards.reward import Context
from strop.sampling.sampler import Generation, SamplingParams
from strop.services.server import Listener
from strop.shared_services import Services
from strop.tools.toolbox import Toolbox

TURNS = 6
FILLER = "The quick brown fox jumps over the lazy dog. "
TOOL = {"name": "lookup", "description": "Look a word up.", "parameters": {"properties": {"word": {"type": "string"}}}}


class Echo:
    """It says the last code word of its context, so a reply that went astray shows."""

    def __init__(self, chat):
        self._codec, self._end = chat.codec, chat.template.end_of_turn

    async def generate(self, ids, params):
        word = re.findall(r"code\w+", self._codec.decode(ids[-24:]))[-1]
        reply = tuple(self._codec.encode(word + self._end))
        return Generation(reply, (0.0,) * len(reply), (0,) * len(reply), "stop_id")

    def session(self, max_sampled_tokens):
        return contextlib.nullcontext(self.generate)


async def ask(http, route, policy, messages):
    if route == "policy.chat":
        return (await policy.chat(messages))["content"]
    body = {
        "chat/completions": {"messages": messages, "tools": [{"type": "function", "function": TOOL}]},
        "responses": {"input": messages, "tools": [{"type": "function", **TOOL}]},
        "messages": {"messages": messages, "tools": [TOOL]},
    }[route]
    async with http.post(f"{policy.base_url}/{route}", json=body, headers={"x-api-key": policy.api_key}) as response:
        return re.search(r'"(?:text|content)":"(code\w+)"', await response.text())[1]


async def play(chat, http, routes, episodes, at_once, sentences):
    """Returns the seconds of each request."""

    async def agent(task, policy):
        messages, number = [], task["number"]
        await all_are_open.wait()
        for turn in range(TURNS):
            messages.append({"role": "user", "content": FILLER * sentences + (word := f"code{number}x{turn}")})
            started = time.perf_counter()
            reply = await ask(http, routes[number % len(routes)], policy, messages)
            seconds.append(time.perf_counter() - started)
            assert reply == word
            messages.append({"role": "assistant", "content": reply})
        await all_are_open.wait()

    async def one(number):
        task, limits = Task({"number": number}, "", [], None), EpisodeLimits(SamplingParams(99), TURNS, 100_000)
        [episode] = await runner.group(Echo(chat), task, 1, limits)
        words = re.findall(r"code\w+", chat.codec.decode(episode.ids(len(episode.segments) - 1)))
        assert words == [f"code{number}x{turn // 2}" for turn in range(2 * TURNS)] and len(episode.leaves) == 1

    seconds, all_are_open = [], asyncio.Barrier(at_once)
    runner = Runner(find_agent(AgentSettings(use=agent)), chat, Toolbox([]), Grader([], Context(Services())))
    async with runner.workers():
        for first in range(0, episodes, at_once):
            await asyncio.gather(*map(one, range(first, first + at_once)))
    return seconds


async def bare(http):
    async def app(scope, receive, send):
        await receive()
        await JSONResponse({})(scope, receive, send)

    seconds = []
    with contextlib.closing(Listener("127.0.0.1", 0)) as listener:
        async with listener.serving(app):
            for _ in range(600):
                started = time.perf_counter()
                async with http.post(listener.url, json={}) as response:
                    await response.text()
                seconds.append(time.perf_counter() - started)
    return seconds


def show(title, seconds):
    median, worst = statistics.median(seconds), statistics.quantiles(seconds, n=100)[-1]
    print(f"{title:48} median {1000 * median:6.2f} ms, 99th percentile {1000 * worst:6.2f} ms")


async def main(episodes):
    chat = Chat(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), ChatSettings(), "tags")
    apis = ["chat/completions", "responses", "messages"]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        show("a bare server", await bare(http))
        for sentences in (10, 100):
            for route in ("policy.chat", *apis):
                show(f"{route}, {10 * sentences} new tokens a turn", await play(chat, http, [route], 100, 1, sentences))
        started = time.perf_counter()
        requests = len(await play(chat, http, apis, episodes, episodes, 10))
        rate = requests / (time.perf_counter() - started)
        print(f"{episodes:,} episodes at once: {requests:,} requests, {rate:.0f} a second, and none crossed or forked")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    asyncio.run(main(parser.parse_args().episodes))
