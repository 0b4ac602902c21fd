"""Real FSDP2 ranks over gloo, in plain processes."""

import asyncio
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from strop.learning.learner import LearnerSettings
from strop.learning.rank import Rank, World
from strop.models.model import Model
from strop.models.settings import ModelSettings
from support import tiny

_parts = {}


def _call(part, method, *arguments):
    return getattr(_parts[part], method)(*arguments)


class Process:
    def __init__(self):
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.close = self._executor.shutdown

    async def run(self, function, *arguments):
        return await asyncio.wrap_future(self._executor.submit(function, *arguments))

    async def call(self, part, method, *arguments):
        return await self.run(_call, part, method, *arguments)

    async def check(self):
        pass


def load(kind, model, trained, **options):
    model = {"vocabulary": tiny.VOCABULARY} | model
    vocabulary = model.pop("vocabulary")
    return kind(ModelSettings(**model), torch.device("cpu"), vocabulary, trained=trained, learns=True, **options)


def make_rank(meeting, number, kind, model, trained, settings, adam):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    settings = LearnerSettings(**settings)
    world = World(meeting, number, torch.device("cpu"), settings)
    _parts["rank"] = rank = Rank(load(kind or Model, model, trained, to_shard=True), settings, adam, 0.7, world)
    passes = _parts["passes"] = []
    forward = rank._forward
    rank._forward = lambda micro: passes.append(rank._degree * bool(len(micro.rows))) or forward(micro)


def passes():
    """Since it was last asked: the size of the team of each, and 0 for one that only kept step."""
    made, _parts["passes"][:] = list(_parts["passes"]), []
    return made


def gradients():
    sharding = _parts["rank"]._sharding
    return {name: sharding.parameters[name].grad.full_tensor() for name in sharding.trained}


def policy_loss(tokens):
    return {"loss": tokens["weight"] * tokens["logprob"] - 0.1 * tokens["entropy"], "logprob": tokens["logprob"]}


def value_loss(tokens):
    return {"loss": (tokens["value"] - tokens["weight"]).square()}
