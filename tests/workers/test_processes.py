import asyncio
import os
import subprocess
import sys

from support.processes import is_gone

from strop.workers.code import UserCode
from strop.workers.guarded import GuardedProcess
from strop.workers.host import Job
from strop.workers.process import SubprocessWorker

WITH_A_CHILD = ["sh", "-c", "sleep 60 & echo $$ $!; wait"]
OWNER = f"""
import os, time
from strop.workers.guarded import GuardedProcess
process = GuardedProcess({WITH_A_CHILD}, environment=os.environ, stdout=1)
time.sleep(60)
"""


def test_a_command_and_its_children_die_with_an_owner_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE) as owner:
        pids = owner.stdout.readline().split()
        owner.kill()
    assert len(pids) == 2 and all(is_gone(int(pid)) for pid in pids)


def test_kill_ends_a_command_and_its_children():
    process = GuardedProcess(WITH_A_CHILD, environment=os.environ, stdout=subprocess.PIPE)
    with process.popen.stdout as output:
        _, child = output.readline().split()
    process.kill()
    assert asyncio.run(process.wait()) == -9 and is_gone(int(child))


def in_a_worker(function):
    async def main():
        worker = SubprocessWorker(keeps_state=False)
        try:
            await worker.load(UserCode("function", function), 256, [])
            return await worker.run(Job(None, finish=str), 5)
        finally:
            worker.kill()

    return asyncio.run(main())


def test_a_worker_has_our_environment_no_input_and_prints_to_standard_error(monkeypatch, capfd):
    monkeypatch.setenv("DB.HOST", "here")
    outcome = in_a_worker(lambda: (print("chatter"), sys.stdin.read(), os.environ.get("DB.HOST")))
    assert outcome.value == "(None, '', 'here')"
    assert capfd.readouterr() == ("", "chatter\n")


def test_a_crash_is_noticed_although_the_worker_has_left_a_process_behind():
    outcome = in_a_worker(lambda: (os.system("sleep 60 &"), os._exit(3)))
    assert (outcome.status, outcome.cause) == ("crashed", "its process ended with status 3")
