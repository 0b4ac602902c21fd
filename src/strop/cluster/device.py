"""A worker's device. It makes what lives on it, and keeps count of the memory that each must leave to the others."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from strop.chat.codec import Codec
from strop.cluster.replicas import Embedded
from strop.cluster.worker import Part
from strop.learning.backends import find_backend
from strop.learning.learner import LearnerSettings
from strop.learning.rank import Job, World
from strop.models import files, hardware
from strop.models.model import Model
from strop.models.settings import ModelSettings
from strop.models.transfer import Meeting
from strop.sampling.embedded import EmbeddedSampler, scoring_sampler
from strop.sampling.sampler import SamplerSettings

DEVICE = Part("device")


class Device:
    def __init__(self, name: str, vocabulary: int, seed: int, thread: ThreadPoolExecutor) -> None:
        transformers.utils.logging.disable_progress_bar()
        self._device, self._vocabulary, self._seed, self._thread = (
            hardware.choose_device(name),
            vocabulary,
            seed,
            thread,
        )
        self._promised = 0
        """To learners. An optimizer takes its memory only at the first step, so that still looks free."""

    def measure(self, dtype: str) -> tuple[torch.dtype, float]:
        chosen = hardware.choose_dtype(dtype, self._device)
        return chosen, hardware.peak_flops(self._device, chosen)

    def world(self, meeting: Meeting, number: int, settings: LearnerSettings) -> World:
        return World(meeting, number, self._device, settings)

    def to_shard(self, job: Job, kind: type[Model], trained: Path | None, frozen: int, has_critic: bool) -> Model:
        """`frozen` is what models that are not trained will take of this device."""
        whole = self._footprint(job.model)
        self._promised += (share := find_backend(job.settings.use).bytes_held(job, whole))
        footprint = replace(whole, weights=0, optimizer=share, other_models=frozen + share * has_critic)
        return self._load(kind, job.model, footprint, trained=trained, learns=True, to_shard=True)

    def frozen(self, settings: ModelSettings) -> Model:
        return self._load(Model, settings, replace(self._footprint(settings), optimizer=0, other_models=self._promised))

    def replica(self, model: Model, codec: Codec, settings: SamplerSettings, is_shared: bool) -> Embedded:
        return Embedded(model, EmbeddedSampler(model, codec.decode, settings), is_shared)

    def scorer(self, model: ModelSettings, settings: SamplerSettings, context_tokens: int, is_shared: bool) -> Embedded:
        return Embedded(frozen := self.frozen(model), scoring_sampler(frozen, settings, context_tokens), is_shared)

    def _footprint(self, settings: ModelSettings) -> hardware.Footprint:
        return hardware.Footprint.of(files.load_config(settings.path), settings, self._device)

    def _load(self, kind: type[Model], settings: ModelSettings, footprint: hardware.Footprint, **more: Any) -> Model:
        options = {"seed": self._seed, "footprint": footprint, "thread": self._thread, **more}
        return kind(settings, self._device, self._vocabulary, **options)
