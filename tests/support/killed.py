"""A program that trains a recipe many times, killing it at another file operation each time, and then resumes each.

It forks after the imports, which would otherwise take most of the time.
"""

import itertools
import json
import os
import signal
import sys

import peft  # noqa: F401
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

from strop import train


def in_child(recipe, kill_at=None):
    """Train in a fork, which is killed at its file operation number `kill_at`. Return whether it got to the end."""
    child = os.fork()
    if child:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0 or (kill_at and status == -signal.SIGKILL), f"{recipe['output']} ended with {status}"
        return status == 0
    operations = itertools.count(1)

    def watch(event, args):
        if event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir"):
            in_run = str(args[0]).startswith(recipe["output"]) or (event == "os.remove" and args[1] != -1)
            if in_run and next(operations) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    torch.set_num_threads(1)
    train(recipe)
    os._exit(0)


if __name__ == "__main__":
    recipe, stride = json.loads(sys.argv[1]), int(sys.argv[2])
    in_child(recipe)
    for point in itertools.count(1, stride):
        killed_recipe = recipe | {"output": f"{recipe['output']}-killed-{point}"}
        if in_child(killed_recipe, point):
            break
        in_child(killed_recipe)
