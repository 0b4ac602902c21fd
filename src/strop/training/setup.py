"""Everything that a recipe names, loaded and checked, except for the weights."""

import random
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from strop.agents.policy import Rules
from strop.agents.runner import Runner, find_agent
from strop.chat.chat import Chat
from strop.data.tasks import Task, Tasks, required
from strop.errors import InputError
from strop.models import files
from strop.models.hardware import Footprint, choose_device, choose_dtype
from strop.models.model import Model
from strop.rewards.grader import Grader
from strop.runs import checkpoints
from strop.runs.folder import RunFolder
from strop.sampling.embedded import EmbeddedSampler, cache_capacity
from strop.sampling.sampler import Params
from strop.tools.toolbox import Toolbox
from strop.training.recipe import Recipe

_DEFAULT_CONTEXT_TOKENS = 4096


class Setup:
    def __init__(self, recipe: Recipe, run: RunFolder | None = None) -> None:
        """`run` is the folder that is to be trained in, or evaluated."""
        self.recipe = recipe
        info = run.info() if run and run.exists else None
        today = datetime.fromisoformat(info["created"]).date() if info else datetime.now(UTC).date()
        agent, toolbox = find_agent(recipe.agent), Toolbox(recipe.tools)
        grader = Grader(recipe.reward, recipe.data.answer_field)
        self.model, self._is_from_a_run = recipe.model, False
        if run and info and info["recipe"]["model"]["path"] == recipe.model.path and (run.path / "base").is_dir():
            self._use_weights(run.path / "base")
        elif (earlier := RunFolder(Path(recipe.model.path))).exists:
            self._use_weights(checkpoints.choose(earlier, None).model)
            self._is_from_a_run = True
        self.device = choose_device(recipe.device)
        self.dtype = choose_dtype(recipe.model.dtype, self.device)
        self.config = files.load_config(self.model.path)
        self.footprint = Footprint.of(self.config, recipe.model, self.device)
        self.tokenizer = files.load_tokenizer(self.model.path)
        tool_format = recipe.tool_format if recipe.tools else None
        self.chat = Chat(self.tokenizer, recipe.chat, tool_format, files.load_end_ids(self.model.path), today)
        if recipe.chat.template:
            self.tokenizer.chat_template = self.chat.template.source  # checkpoints and exports carry it
        self.runner = Runner(agent, self.chat, toolbox, grader)
        rollout = recipe.rollout
        stop_ids = frozenset() if rollout.ignore_eos else self.chat.stop_ids
        params = Params(rollout.max_tokens_per_turn, recipe.seed, rollout.temperature, stop_ids=stop_ids)
        self.rules = Rules(params, rollout.max_turns, self._context_tokens())
        self.longest_prompt = 0

    @property
    def eval_rules(self) -> Rules:
        settings, params = self.recipe.eval, self.rules.params
        temperature = params.temperature if settings.temperature is None else settings.temperature
        params = replace(params, temperature=temperature, top_p=settings.top_p, top_k=settings.top_k)
        return replace(self.rules, params=params)

    def pin_base(self, run: RunFolder) -> None:
        if self._is_from_a_run:
            self._use_weights(checkpoints.pin_base(run, Path(self.model.path)))

    def _use_weights(self, folder: Path) -> None:
        self.model = self.model.model_copy(update={"path": str(folder.resolve())})

    def tasks(self, split: Literal["train", "eval"]) -> Tasks:
        return Tasks(self.recipe.data, split, self._accept)

    def for_evaluation(self, tasks: Tasks) -> list[Task]:
        """At most `eval.max_tasks` of them: a fair sample, and the same one whatever the seed."""
        count = min(self.recipe.eval.max_tasks or len(tasks.all), len(tasks.all))
        return [tasks.all[index] for index in sorted(random.Random(0).sample(range(len(tasks.all)), count))]

    def prompt_ids(self, task: Task) -> list[int]:
        toolbox = self.runner.toolbox
        return self.chat.start(task.prompt, toolbox.schemas(toolbox.chosen(task.tools))).ids

    def load_model(self, trained: Path | None = None, learns: bool = False) -> Model:
        settings = self.model if trained or learns else self.model.model_copy(update={"lora": None})
        vocabulary = self.chat.codec.vocabulary
        return Model(
            settings,
            self.device,
            vocabulary,
            trained=trained,
            learns=learns,
            seed=self.recipe.seed,
            footprint=self.footprint,
        )

    def sampler(self, model: Model, contexts: int | None = None) -> EmbeddedSampler:
        """`contexts` keeps its cache to the size of so many full contexts."""
        settings = self.recipe.sampler
        if contexts:
            size = contexts * self.rules.max_context_tokens * self.footprint.cache_per_token
            settings = settings.model_copy(update={"cache_gb": size / 1e9})
        return EmbeddedSampler(model, self.chat.codec.decode, settings)

    def _accept(self, task: Task) -> bool:
        if any(reward.needs_answer for reward in self.runner.grader.rewards):
            gold = required(task.row, self.recipe.data.answer_field, "answer_field")
            if any(
                not isinstance(each, str | int | float) or each != each
                for each in (gold if isinstance(gold, list) else [gold])
            ):
                raise InputError(
                    f"the field {self.recipe.data.answer_field!r} must be text, a number or a list of them"
                )
        length, limit = len(self.prompt_ids(task)), self.rules.max_context_tokens
        if length < limit:
            self.longest_prompt = max(self.longest_prompt, length)
        elif self.recipe.data.overlong == "error":
            raise InputError(
                f"the prompt is {length:,} tokens as the model sees it, and the context is only {limit:,}. "
                "Raise `rollout.max_context_tokens`, or set `data.overlong: drop`."
            )
        return length < limit

    def _context_tokens(self) -> int:
        most = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        tokens = self.recipe.rollout.max_context_tokens or min(_DEFAULT_CONTEXT_TOKENS, most or _DEFAULT_CONTEXT_TOKENS)
        if most and tokens > most:
            raise InputError(f"rollout.max_context_tokens is {tokens:,}, and the model was made for at most {most:,}")
        if tokens > (capacity := cache_capacity(self.recipe.sampler, self.footprint)):
            raise InputError(
                f"sampler.cache_gb holds {capacity:,} tokens, less than one context of {tokens:,}. Raise it."
            )
        return tokens
