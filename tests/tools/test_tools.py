import asyncio
import enum
import itertools
import os
import subprocess
import sys
import threading
import time
from typing import Literal

import pytest
from support.processes import is_gone

from strop.episodes.episode import Episode
from strop.errors import InputError
from strop.tools.built_in.calculator import calculator
from strop.tools.provider import ToolSettings
from strop.tools.toolbox import Request, Toolbox


def run(tool, *episodes, **limits):
    """Each episode is a list of (name, arguments), called one after another. Returns their statuses and texts."""

    async def play(toolbox, number, calls):
        episode = Episode({"number": number})
        async with toolbox.open(episode, toolbox.chosen(None)) as tools:
            texts = [(await tools.run([Request(*call)]))[0].text for call in calls]
        assert episode.task == {"number": number}
        return [(call.status, text) for call, text in zip(episode.calls, texts, strict=True)]

    async def main():
        toolbox = Toolbox([ToolSettings(use=tool, **limits)])
        async with toolbox.running():
            return await asyncio.gather(*(play(toolbox, *each) for each in enumerate(episodes)))

    return asyncio.run(main())


def code_tool():
    def python(code: str) -> str:
        exec(code, scope := {})
        return scope.get("out", "done")

    return python


def test_a_typed_function_gives_its_full_schema_and_gets_its_own_types():
    class Unit(enum.Enum):
        KM = "km"

    async def route(stops: list[str], unit: Unit, mode: Literal["car", "foot"] = "car", limit: int | None = None):
        """Plan a route.

        Args:
            stops: Places to visit.
        """
        return [stops, unit is Unit.KM, mode, limit]

    [schema] = Toolbox([ToolSettings(use=route)]).schemas(["route"])
    parameters = schema["function"]["parameters"]
    assert schema["function"]["description"] == "Plan a route."
    assert parameters["required"] == ["stops", "unit"]
    assert parameters["properties"]["stops"] == {
        "type": "array",
        "items": {"type": "string"},
        "description": "Places to visit.",
    }
    assert parameters["properties"]["mode"] == {"type": "string", "enum": ["car", "foot"], "default": "car"}
    assert run(route, [("route", {"stops": ["a"], "unit": "km"})]) == [[("ok", '[["a"], true, "car", null]')]]


def test_every_way_to_fail_has_its_own_status_and_the_tool_lives_on():
    programs = {
        "while True: pass": "timeout",
        "x = bytearray(512 * 2**20)": "memory",
        "import os; os._exit(3)": "error",
        "import sys; sys.exit(0)": "error",
        "1 / 0": "error",
        "import numpy; out = str(numpy.ones(2).sum())": "ok",
        "out = 'x' * 10**7": "ok",
    }
    calls = [("python", {"code": code}) for code in programs]
    [outcomes] = run(code_tool(), calls, timeout_s=2, max_memory_mb=256, max_output_chars=100)
    assert [status for status, _ in outcomes] == list(programs.values())
    assert "ZeroDivisionError" in outcomes[4][1]
    assert outcomes[-1][1] == "x" * 100 + "\n[9,999,900 more characters cut]"


def test_a_service_that_trickles_hits_a_total_deadline():
    async def fetch() -> str:
        async def trickle(reader, writer):
            while not reader.at_eof():
                writer.write(b".")
                await asyncio.sleep(0.05)

        async with await asyncio.start_server(trickle, "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            try:
                return await reader.read()
            finally:
                writer.close()

    assert run(fetch, [("fetch", {})], timeout_s=0.3) == [[("timeout", "Error: no result within 0.3 s")]]


def test_limits_are_shared_by_episodes_and_queueing_does_not_count_as_time():
    running, peaks, starts = set(), [], []

    async def work(number: int) -> str:
        running.add(number)
        peaks.append(len(running))
        starts.append(time.monotonic())
        await asyncio.sleep(0.2)
        running.remove(number)
        return "ok"

    outcomes = run(work, *([("work", {"number": n})] for n in range(12)), max_concurrent=2, timeout_s=1)
    assert (outcomes, max(peaks)) == ([[("ok", "ok")]] * 12, 2)
    starts.clear()
    run(work, *([("work", {"number": n})] for n in range(5)), max_calls_per_s=20)
    assert starts[-1] - starts[0] > 3 / 20


@pytest.mark.parametrize("in_process", [False, True])
def test_a_class_keeps_state_for_one_episode_and_is_always_closed(tmp_path, in_process):
    class Notebook:
        def __init__(self, task):
            self.number, self.lines = task.pop("number"), []

        def write(self, text: str) -> str:
            self.lines.append(text)
            return f"{self.number}: {' '.join(self.lines)}"

        def fail(self) -> str:
            raise ValueError("no")

        def close(self):
            (tmp_path / str(self.number)).write_text(" ".join(self.lines))

    a, b = ("write", {"text": "a"}), ("write", {"text": "b"})
    first, second = run(Notebook, [a, ("fail", {}), b], [b, ("close", {})], in_process=in_process)
    assert first == [("ok", "0: a"), ("error", "Error: ValueError: no"), ("ok", "0: a b")]
    assert [status for status, _ in second] == ["ok", "malformed"]
    assert [(tmp_path / name).read_text() for name in "01"] == ["a b", "b"]


def test_an_instance_survives_a_timeout_and_is_closed_when_its_episode_is_cancelled(tmp_path):
    class Shell:
        def hang(self) -> str:
            (tmp_path / "hanging").touch()
            time.sleep(60)

        def close(self):
            with (tmp_path / "closed").open("a") as file:
                file.write("x")

    assert run(Shell, [("hang", {})], timeout_s=0.2)[0][0][0] == "timeout"
    (tmp_path / "hanging").unlink()

    async def main():
        toolbox = Toolbox([ToolSettings(use=Shell)])

        async def episode():
            async with toolbox.open(Episode({}), ["hang"]) as tools:
                await tools.run([Request("hang", {})])

        async with toolbox.running():
            task = asyncio.create_task(episode())
            while not (tmp_path / "hanging").exists():
                await asyncio.sleep(0.02)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    assert (tmp_path / "closed").read_text() == "xx"


def test_no_child_survives_a_killed_trainer():
    program = """
import asyncio, os, subprocess
from strop.episodes.episode import Episode
from strop.tools.provider import ToolSettings
from strop.tools.toolbox import Request, Toolbox
def spawn() -> str:
    return f"{os.getpid()} {subprocess.Popen(['sleep', '60']).pid}"
async def main():
    async with Toolbox([ToolSettings(use=spawn)]).open(Episode({}), ["spawn"]) as tools:
        print((await tools.run([Request("spawn", {})]))[0].text, flush=True)
        await asyncio.sleep(60)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as trainer:
        worker, child = map(int, trainer.stdout.readline().split())
        trainer.kill()
    assert is_gone(worker) and is_gone(child)


def test_what_cannot_travel_names_the_cure():
    lock = threading.Lock()

    def locked() -> str:
        with lock:
            return str(os.getpid())

    with pytest.raises(InputError, match="in_process: true"):
        run(locked, [("locked", {})])
    assert run(locked, [("locked", {})], in_process=True) == [[("ok", str(os.getpid()))]]


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("import no_such_package", "look", r"(?s)does not import.*line 1.*no_such_package"),
        ("def look(:", "look", "SyntaxError"),
        ("def lookup(): ...", "lookp", "Did you mean 'lookup'"),
        ("def look(*words): ...", "look", "by name"),
    ],
)
def test_a_tool_that_does_not_load_says_why(tmp_path, source, name, message):
    (tmp_path / "tools.py").write_text(source)
    with pytest.raises(InputError, match=message):
        Toolbox([ToolSettings(use=f"{tmp_path / 'tools.py'}:{name}")])


def test_the_calculator_is_exact():
    cases = {"0.1 + 0.2": "0.3", "2^10": "1024", "1,200 * $3 =": "3600", "1/3": "0.333333333333", "round(2.5)": "3"}
    cases |= {f"{a} * {b}": str(a * b) for a, b in itertools.product([987654321987654321, -7], repeat=2)}
    assert {text: calculator(text) for text in cases} == cases


@pytest.mark.parametrize("text", ["__import__('os')", "9**9**9**9", "1/0", "().__class__", "'a' * 9", "(" * 500, ""])
def test_the_calculator_refuses_all_but_bounded_arithmetic(text):
    with pytest.raises(ValueError, match=r"arithmetic|too large|by zero"):
        calculator(text)
