"""A worker's device. It makes what lives on it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from strop.chat.codec import Codec
from strop.cluster.replicas import Embedded
from strop.cluster.worker import Part
from strop.learning.learner import LearnerSettings
from strop.learning.rank import World
from strop.models import files, hardware
from strop.models.cards import Card
from strop.models.footprint import Footprint
from strop.models.memory import MemoryBudget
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
        self._card = Card.of(self._device)

    def measure(self, dtype: str) -> tuple[Card, float]:
        return self._card, hardware.peak_flops(self._device, self._card.dtype_for(dtype))

    def world(self, meeting: Meeting, number: int, settings: LearnerSettings) -> World:
        return World(meeting, number, self._device, settings)

    def to_shard(self, kind: type[Model], settings: ModelSettings, trained: Path | None, memory: MemoryBudget) -> Model:
        return self._load(kind, settings, memory, trained=trained, learns=True, to_shard=True)

    def frozen(self, settings: ModelSettings, context_tokens: int, memory: MemoryBudget | None = None) -> Model:
        """Without a budget, it has the device to itself."""
        if not memory:
            footprint = Footprint.of(files.load_config(settings.path), settings, self._card.dtype_for(settings.dtype))
            memory = replace(MemoryBudget.of(footprint, self._card, learns=False), context_tokens=context_tokens)
        return self._load(Model, settings, memory)

    def replica(self, model: Model, codec: Codec, settings: SamplerSettings, is_shared: bool) -> Embedded:
        return Embedded(model, EmbeddedSampler(model, codec.decode, settings), is_shared, settings.timeout_s)

    def scorer(self, model: ModelSettings, settings: SamplerSettings, context_tokens: int, is_shared: bool) -> Embedded:
        frozen = self.frozen(model, context_tokens)
        return Embedded(frozen, scoring_sampler(frozen, settings), is_shared, settings.timeout_s)

    def _load(self, kind: type[Model], settings: ModelSettings, memory: MemoryBudget, **more: Any) -> Model:
        options = {"seed": self._seed, "memory": replace(memory, card=self._card), "thread": self._thread, **more}
        return kind(settings, self._device, self._vocabulary, **options)
