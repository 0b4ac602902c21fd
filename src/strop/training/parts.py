"""Loads the models that a recipe needs, and makes samplers and learners of them, on this machine."""

import contextlib
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from strop.agents.runner import Plays
from strop.durable import PARTIAL, writing
from strop.episodes.episode import Episode, Segment
from strop.errors import InputError
from strop.learning.learner import Batch, Learner
from strop.learning.native import NativeLearner
from strop.learning.optimizer import Adam
from strop.models import experts, files
from strop.models.footprint import Footprint
from strop.models.hardware import device_thread, peak_flops, run_on
from strop.models.model import Model
from strop.models.settings import ModelSettings
from strop.models.values import ValueModel
from strop.runs.checkpoints import Checkpoint
from strop.sampling.embedded import EmbeddedSampler, scoring_sampler
from strop.sampling.pool import Fleet, Maker, Pool
from strop.sampling.replica import Replica
from strop.sampling.sampler import Sampler, SamplerSettings
from strop.sampling.servers.fleet import ByDisk, start_server, urls_of
from strop.sampling.servers.server import Served
from strop.sampling.verification import Verifier
from strop.training.freshness import MAX_GAP
from strop.training.prepare import Preparer
from strop.training.setup import Setup
from strop.training.trainee import Trainee
from strop.training.update import Updater
from strop.workers.tasks import all_entered

_PROBE = "A shop sold 417 apples on Monday and 286 on Tuesday, so it sold 703 in all. How many were left?"


class Parts:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._recipe, self._thread = setup, setup.recipe, device_thread(setup.device)
        self._memory = setup.memory
        self._stack = contextlib.ExitStack()
        self._pools: list[Pool] = []
        self._standalone: list[Sampler] = []
        self.runner: Plays = setup.runner

    @property
    def peak_flops(self) -> float:
        return run_on(self._thread, peak_flops, self._setup.device, self._dtype)

    @property
    def _dtype(self) -> torch.dtype:
        return self._memory.card.dtype_for(self._recipe.model.dtype)

    def close(self) -> None:
        self._stack.close()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.runner.workers(), all_entered(pool.running() for pool in self._pools):
            yield

    def for_training(self, resumed: Checkpoint | None) -> tuple[Sampler, Updater]:
        setup, recipe, algorithm = self._setup, self._recipe, self._setup.algorithm
        policy = self._learner(Model, resumed.model if resumed else None)
        preparer = Preparer(
            algorithm, setup.rules, Trainee(policy, algorithm), stands_alone=self._standalone.__contains__
        )
        if algorithm.credit == "gae":
            critic = self._learner(ValueModel, resumed.path / "critic" / "model" if resumed else None)
            preparer.critic = Trainee(critic, algorithm)
        if algorithm.kl_weight:
            preparer.reference = self._served_scorer(setup.model.path) or self._reference(policy)
        paths = dict.fromkeys(setup.teachers.paths.values())
        if teachers := {path: self._served_scorer(path) or self._scorer(path) for path in paths}:
            preparer.teacher_of = lambda episode: teachers[setup.teachers.path_for(episode.task)]
        return self._sampler(policy), Updater(preparer, recipe.train, recipe.rollout.max_lag, self._max_gap)

    def for_evaluation(self, checkpoint: Checkpoint | None) -> tuple[Sampler, Any]:
        """A sampler, and the weights to give it. One that is elsewhere needs a learner to be checked against."""
        setup, trained = self._setup, checkpoint.model if checkpoint else None
        self._memory.require_fit()
        if self._recipe.cluster or self._recipe.sampler.use != "embedded":
            learner = self._learner(Model, trained)
            return self._sampler(learner), learner.weights()
        model = self._own(Model, trained, learns=False) if trained else self._frozen(setup.model.path)
        return EmbeddedSampler(model, setup.chat.codec.decode, self._recipe.sampler), model

    def _learner(self, kind: type[Model], trained: Path | None) -> Learner:
        return NativeLearner(self._own(kind, trained), self._recipe.learner, *self._learning)

    def _sampler(self, policy: Learner) -> Sampler:
        settings = self._recipe.sampler
        if settings.use == "embedded":
            return EmbeddedSampler(policy.weights(), self._setup.chat.codec.decode, settings)
        return self._servers(policy, lambda start: {"server": partial(start, None, self._setup.device.type != "cpu")})

    def _reference(self, policy: Learner) -> Sampler:
        if not self._recipe.model.lora:
            return self._scorer(self._setup.model.path)
        return scoring_sampler(policy.weights().without_adapter(), self._recipe.sampler)

    def _scorer(self, path: str) -> Sampler:
        return scoring_sampler(self._frozen(path), self._recipe.sampler)

    def _own(self, kind: type[Model], trained: Path | None, learns: bool = True) -> Model:
        options = {"trained": trained, "learns": learns, "seed": self._recipe.seed}
        return self._load(kind, self._setup.model, memory=self._memory.budget, **options)

    def _frozen(self, path: str) -> Model:
        """The policy's budget has counted its weights."""
        settings = self._unadapted(path)
        footprint = Footprint.of(files.load_config(path), settings, self._dtype)
        return self._load(Model, settings, memory=replace(self._memory.budget, footprint=footprint))

    def _load(self, kind: type[Model], settings: ModelSettings, **options: Any) -> Model:
        device, vocabulary = self._setup.device, self._setup.vocabulary
        return run_on(self._thread, kind, settings, device, vocabulary, thread=self._thread, **options)

    def _unadapted(self, path: str) -> ModelSettings:
        return self._setup.model.model_copy(update={"path": path, "lora": None})

    def _servers(self, policy: Learner, started: Callable[[Any], dict[str, Maker]]) -> Pool:
        """`started` makes the servers that are not already running, from a function that starts one."""
        settings, setup = self._recipe.sampler, self._setup
        lora, courier = setup.model.lora, ByDisk(self._scratch, settings, setup.tokenizer)
        if lora and files.base_of(setup.model.path):
            raise InputError(
                "sampler: a server cannot put LoRA on another adapter. Merge that one with `strop export`."
            )
        cluster, shape = self._recipe.cluster, experts.shape_of(setup.config)
        replays = setup.model.router_replay and experts.can_replay(setup.config)
        route_shape = (setup.config.get_text_config().num_hidden_layers, shape[1]) if shape and replays else None

        async def start(url: str | None, shares_device: bool, where: Any = None) -> Replica:
            gpus = cluster.gpus_per_sampler if cluster and not shares_device else 1
            served = self._served(setup.model.path, lora_rank=lora and lora.rank, gpus=gpus, route_shape=route_shape)
            served = replace(served, memory_share=self._memory.server_share) if shares_device else served
            path = setup.model.path if lora else str(courier.first)
            return await self._start_server(where, settings, served, url, path, shares_device)

        def makers() -> dict[str, Maker]:
            return (
                {url: partial(start, url, False) for url in urls_of(settings)}
                if settings.is_running
                else started(start)
            )

        if not makers():
            raise InputError(f"sampler.urls_file: {settings.urls_file} names no server")
        return self._pool(Fleet(makers, courier, self._verifier(policy), self._least_replicas), settings)

    async def _start_server(self, where: Any, *arguments: Any) -> Replica:
        return await start_server(*arguments)

    def _served_scorer(self, path: str) -> Sampler | None:
        if not (settings := self._setup.scorer_of(path)):
            return None
        start = partial(start_server, settings, self._served(path, is_frozen=True), path=path, shares_device=False)
        self._standalone.append(
            self._pool(Fleet(lambda: {url: partial(start, url) for url in urls_of(settings)}), settings)
        )
        return self._standalone[-1]

    def _served(self, path: str, **more: Any) -> Served:
        rows, dtype = files.load_config(path).get_text_config().vocab_size, str(self._dtype).removeprefix("torch.")
        return Served(path, dtype, self._context_tokens, self._setup.vocabulary, rows, **more)

    def _pool(self, fleet: Fleet, settings: SamplerSettings) -> Pool:
        self._pools.append(Pool(fleet, self._setup.chat.codec.decode, settings.timeout_s))
        return self._pools[-1]

    def _verifier(self, policy: Learner) -> Verifier:
        async def of_learner(ids: Sequence[int]) -> list[float]:
            segments = [Segment(None, "prompt", tuple(ids[:1])), Segment(0, "demonstration", tuple(ids[1:]))]
            output = await policy.forward(Batch([Episode({}, segments=segments)]), ["raw_logprob"])
            await policy.release()  # a server on its GPU is about to wake up
            return output.values["raw_logprob"].tolist()

        ids = [*self._setup.chat.codec.encode(_PROBE), 1, 0]  # a toy tokenizer may know none of its words
        return Verifier(ids[: self._context_tokens], of_learner, self._max_gap)

    @cached_property
    def _scratch(self) -> Path:
        """In the run folder, or else beside it, since other machines must see it. A killed run's is cleared later."""
        near = next(each for each in Path(self._recipe.output, "x").parents if each.is_dir())
        with writing(near):
            folder = tempfile.mkdtemp(PARTIAL, ".", near)
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    @property
    def _least_replicas(self) -> int | None:
        return None

    @property
    def _learning(self) -> tuple[Adam, float]:
        """The optimizer's settings, and the policy's temperature."""
        train, is_supervised = self._recipe.train, self._setup.algorithm.is_supervised
        adam = Adam(train.max_grad_norm, train.weight_decay, train.betas)
        return adam, 1.0 if is_supervised else self._recipe.rollout.temperature

    @property
    def _max_gap(self) -> float:
        return self._recipe.train.max_logprob_gap or MAX_GAP[self._dtype]

    @property
    def _context_tokens(self) -> int:
        return self._setup.rules.max_context_tokens
