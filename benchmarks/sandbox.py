"""The sandbox and the tool server.

python benchmarks/sandbox.py calls       # trivial Python calls a second, beside a fresh interpreter for each
python benchmarks/sandbox.py episodes    # 1,000 episodes at once on one server, each with a kernel; then it is killed
"""

import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from strop import Episode
from strop.sandbox import bubblewrap
from strop.tools.built_in import tool_settings
from strop.tools.toolbox import Request, Toolbox

CODE, CALLS, ROUNDS = "print(6 * 7)", 400, 5


async def call(tools, code):
    [result] = await tools.run([Request("python", {"code": code})])
    return result.text


async def through_the_tool(at_once):
    toolbox = Toolbox([tool_settings("python")])

    async def episode(calls):
        async with toolbox.open(Episode({}), ["python"]) as tools:
            for _ in range(calls):
                assert await call(tools, CODE) == "42"

    async with toolbox.running():
        await asyncio.gather(*(episode(1) for _ in range(at_once)))
        started = time.monotonic()
        await asyncio.gather(*(episode(CALLS // at_once) for _ in range(at_once)))
        return CALLS / (time.monotonic() - started)


def fresh_interpreters(prefix, at_once):
    def once(_):
        assert subprocess.check_output([*prefix, sys.executable, "-c", CODE]) == b"42\n"

    started = time.monotonic()
    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(once, range(CALLS)))
    return CALLS / (time.monotonic() - started)


def calls():
    ways = {
        "the python tool": lambda at_once: asyncio.run(through_the_tool(at_once)),
        "fresh interpreter, sandboxed": lambda at_once: fresh_interpreters(next(bubblewrap.launchers([])), at_once),
        "fresh interpreter, bare": lambda at_once: fresh_interpreters([], at_once),
    }
    for at_once in (1, os.cpu_count()):
        rounds = [[way(at_once) for way in ways.values()] for _ in range(ROUNDS)]
        for name, rates in zip(ways, zip(*rounds, strict=True), strict=True):
            spread = f"{min(rates):.0f} to {max(rates):.0f}"
            print(f"{at_once} at once, {name}: {statistics.median(rates):.0f} a second ({spread})")


async def crowd(url, count, server):
    """All are open at the same time. Each keeps a variable and a file of its own, and reads them back."""
    toolbox, everyone = Toolbox([tool_settings({"use": "remote", "url": url})]), asyncio.Barrier(count + 1)
    right = []

    async def episode(number):
        async with toolbox.open(Episode({}), ["python"]) as tools:
            await call(tools, f"x = {number}; open('own', 'a').write('{number}')")
            await everyone.wait()
            seen = [await call(tools, "x += 1; x, open('own').read()") for _ in range(3)]
            right.append(seen == [repr((number + step, str(number))) for step in (1, 2, 3)])
            await everyone.wait()
            await asyncio.Future()

    free, started = psutil.virtual_memory().available, time.monotonic()
    async with toolbox.running(), asyncio.TaskGroup() as group:
        tasks = [group.create_task(episode(number)) for number in range(count)]
        for phase in ("opened", "made three more calls each"):
            await everyone.wait()
            print(f"{count} episodes {phase} in {time.monotonic() - started:.1f} s")
            started = time.monotonic()
        used = free - psutil.virtual_memory().available
        print(f"{sum(right)} of {count} saw just their own state; {used / 1e9:.1f} GB")
        below = psutil.Process(server.pid).children(recursive=True)
        server.kill()
        for task in tasks:
            task.cancel()
    return below


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def episodes(count=1000):
    command = [sys.executable, "-m", "strop", "tools", "serve", "python", "--port", "0"]
    command += ["tools.keep_state=true", f"sandbox.max_workspaces={count}"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": folder}) as server,
    ):
        try:
            below = asyncio.run(crowd(server.stdout.readline().split()[-1], int(count), server))
        finally:
            server.kill()
        deadline = time.monotonic() + 60
        while any(map(is_running, below)) and time.monotonic() < deadline:
            time.sleep(0.2)
        left = sum(map(is_running, below))
        print(f"After SIGKILL: {left} of {len(below)} processes and {len(os.listdir(folder))} files left")


if __name__ == "__main__":
    {"calls": calls, "episodes": episodes}[sys.argv[1]](*sys.argv[2:])
