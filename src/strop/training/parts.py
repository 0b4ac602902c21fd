"""Loads the models that a recipe needs, and makes samplers and learners of them."""

from pathlib import Path

from strop.learning.native import NativeLearner
from strop.learning.optimizer import Adam
from strop.models.model import Model, device_thread
from strop.models.settings import ModelSettings
from strop.models.values import ValueModel
from strop.runs.checkpoints import Checkpoint
from strop.sampling.embedded import EmbeddedSampler
from strop.training.freshness import MAX_GAP
from strop.training.prepare import Preparer
from strop.training.setup import Setup
from strop.training.trainee import Trainee
from strop.training.update import Updater

_SCORED_CONTEXTS = 2
"""How many full contexts the cache of a teacher or the reference holds."""


class Parts:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._thread = setup, device_thread(setup.device)

    def for_training(self, resumed: Checkpoint | None) -> tuple[EmbeddedSampler, Updater]:
        setup, recipe, algorithm = self._setup, self._setup.recipe, self._setup.algorithm
        policy = self._own(Model, resumed.model if resumed else None)
        preparer = Preparer(algorithm, setup.rules, self._trainee(policy))
        if algorithm.credit == "gae":
            critic = self._own(ValueModel, resumed.path / "critic" / "model" if resumed else None)
            preparer.critic = self._trainee(critic)
        if algorithm.kl_weight:
            preparer.reference = self._scorer(
                policy.without_adapter() if recipe.model.lora else self._frozen(setup.model.path)
            )
        if teachers := {
            path: self._scorer(self._frozen(path)) for path in dict.fromkeys(setup.teachers.paths.values())
        }:
            preparer.teacher_of = lambda episode: teachers[setup.teachers.path_for(episode.task)]
        max_gap = recipe.train.max_logprob_gap or MAX_GAP[setup.dtype]
        return self._sampler(policy), Updater(preparer, recipe.train, recipe.rollout.max_lag, max_gap)

    def for_evaluation(self, checkpoint: Checkpoint | None) -> EmbeddedSampler:
        setup = self._setup
        if not checkpoint:
            return self._sampler(self._frozen(setup.model.path))
        return self._sampler(self._own(Model, checkpoint.model, learns=False))

    def _own(self, kind: type[Model], trained: Path | None, learns: bool = True) -> Model:
        setup = self._setup
        return kind(
            setup.model,
            setup.device,
            setup.vocabulary,
            trained=trained,
            learns=learns,
            seed=setup.recipe.seed,
            footprint=setup.footprint,
            thread=self._thread,
        )

    def _frozen(self, path: str) -> Model:
        setup = self._setup
        settings = ModelSettings(path=path, dtype=setup.model.dtype, kernels=setup.model.kernels)
        footprint = setup.footprint if path == setup.model.path else None
        return Model(settings, setup.device, setup.vocabulary, footprint=footprint, thread=self._thread)

    def _trainee(self, model: Model) -> Trainee:
        recipe, algorithm = self._setup.recipe, self._setup.algorithm
        adam = Adam(recipe.train.max_grad_norm, recipe.train.weight_decay, recipe.train.betas)
        temperature = 1.0 if algorithm.is_supervised else recipe.rollout.temperature
        return Trainee(NativeLearner(model, recipe.learner, adam, temperature), algorithm)

    def _sampler(self, model: Model) -> EmbeddedSampler:
        return EmbeddedSampler(model, self._setup.chat.codec.decode, self._setup.recipe.sampler)

    def _scorer(self, model: Model) -> EmbeddedSampler:
        size = _SCORED_CONTEXTS * self._setup.rules.max_context_tokens * model.footprint.cache_per_token
        settings = self._setup.recipe.sampler.model_copy(update={"cache_gb": size / 1e9})
        return EmbeddedSampler(model, self._setup.chat.codec.decode, settings)
