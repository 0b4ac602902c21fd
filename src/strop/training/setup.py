"""Everything that a recipe names, loaded and checked, except for the rows and the weights."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from strop.agents.agent import find_agent
from strop.agents.rules import Rules
from strop.agents.runner import Runner
from strop.agents.transcript import demonstrated
from strop.agents.user import user_for
from strop.algorithms.own import check_own_code
from strop.chat.chat import Chat
from strop.data.conversations import Conversation
from strop.data.tasks import Task
from strop.episodes.episode import Episode
from strop.errors import InputError
from strop.learning.backends import find_backend
from strop.learning.rank import Job, Rank
from strop.models import files
from strop.models.cards import Card
from strop.models.hardware import choose_device
from strop.models.processor import Processor
from strop.rewards.grader import Grader
from strop.rewards.reward import Context
from strop.runs import checkpoints
from strop.runs.folder import RunFolder
from strop.sampling.embedded import cache_capacity
from strop.sampling.sampler import Params, ScorerSettings
from strop.services.services import Services
from strop.tools.toolbox import Toolbox
from strop.training.memory_plan import MemoryPlan
from strop.training.recipe import Recipe
from strop.training.teachers import Teachers

_DEFAULT_CONTEXT_TOKENS = 4096


class Setup:
    def __init__(self, recipe: Recipe, run: RunFolder | None = None, gpu: Card | None = None) -> None:
        """`run` is the folder that is to be trained in, or evaluated. With `gpu`, it only plans for that card."""
        self.recipe = recipe
        info = run.info() if run and run.exists else None
        today = datetime.fromisoformat(info["created"]).date() if info else datetime.now(UTC).date()
        agent = find_agent(recipe.agent, recipe.data.answer_field, recipe.has_reported_reward)
        if agent.is_apart and (recipe.tools or recipe.user):
            raise InputError(
                "agent: only an `async def` can use the recipe's `tools` and `user`. Others bring their own."
            )
        toolbox = Toolbox(recipe.tools, recipe.sandbox, recipe.tool_format)
        self._format = toolbox.own_format or recipe.tool_format
        if toolbox.own_format and recipe.tool_format != "auto":
            raise InputError("tool_format has no effect on these tools, which are called in a format of their own")
        fields = recipe.data.prompt_field, recipe.data.answer_field
        grader = Grader(
            recipe.reward, Context(Services(recipe.sandbox), *fields, lambda: self.chat.codec.special_tokens)
        )
        is_same_model = info and info["recipe"]["model"]["path"] == recipe.model.path
        pinned = checkpoints.pinned_base(run) if run and is_same_model else None
        self.model = recipe.model
        self._use_weights(str(pinned.resolve()) if pinned else checkpoints.weights_of(recipe.model.path))
        self._is_from_a_run = not pinned and self.model.path != recipe.model.path
        self.device = choose_device("cpu" if recipe.cluster or gpu else recipe.device)
        """This process's. On a cluster it holds no model."""
        self.knows_card = bool(gpu) or not recipe.cluster
        """That of a cluster is known only once its workers are placed."""
        self.config = files.load_config(self.model.path)
        files.network_class(self.config)  # refuses what is no causal language model, ahead of its tokenizer
        if recipe.model.vision.changed() and self.config.model_type not in files.WITH_VISION:
            raise InputError(f"model.vision: strop gives no images to a {self.config.model_type} model")
        self.data = recipe.data
        if self.config.model_type not in files.WITH_VISION and "images_field" not in recipe.data.changed():
            self.data = recipe.data.model_copy(update={"images_field": None})  # a field of that name may be anything
        self._eyes = self._find_eyes()
        self.tokenizer = files.load_tokenizer(self.model.path)
        self._today, self._chats = today, dict[tuple[bool, bool | None], Chat]()
        self.chat = self._chat_for(bool(recipe.tools) or not recipe.agent.is_built_in, None)
        self.vocabulary = self.chat.codec.vocabulary
        if recipe.chat.template:
            self.tokenizer.chat_template = self.chat.template.source  # checkpoints and exports carry it
        self.chat.check_tools(toolbox.schemas(toolbox.chosen(None)))
        self.runner = Runner(agent, self.chat, toolbox, grader, user_for(recipe.user) if recipe.user else None)
        rollout = recipe.rollout
        stop_ids = frozenset() if rollout.ignore_eos else self.chat.stop_ids
        params = Params(rollout.max_tokens_per_turn, recipe.seed, rollout.temperature, stop_ids=stop_ids)
        self.rules = Rules(params, rollout.max_turns, self._context_tokens(), rollout.max_response_tokens)
        self.model = self.model.model_copy(
            update={"rope_tokens": self.model.rope_tokens or self.rules.max_context_tokens}
        )
        if self.model.rope_tokens and self.model.rope_tokens < self.rules.max_context_tokens:
            raise InputError(f"model.rope_tokens must be at least the context's {self.rules.max_context_tokens:,}")
        if (recipe.agent.above_tokens or 0) >= self.rules.max_context_tokens:
            raise InputError(f"agent.above_tokens must be below the context's {self.rules.max_context_tokens:,} tokens")
        card = gpu or Card.of(self.device)
        self.memory = MemoryPlan(recipe, self.config, card, self.rules.max_context_tokens, learns=False)
        self._check_cache_size()
        self.longest_prompt = 0
        constant = {"constant_tokens": recipe.algorithm.constant_tokens or self.rules.most_sampled}
        self.algorithm = recipe.algorithm.resolved(rollout.max_lag).model_copy(update=constant)

    @cached_property
    def teachers(self) -> Teachers:
        """Only training needs them."""
        return Teachers(self.recipe, self.tokenizer, self.rules.max_context_tokens)

    @cached_property
    def backend(self) -> type[Rank]:
        """Only a cluster needs it, and only then must it be installed."""
        (backend := find_backend(self.recipe.learner.use)).check(self.job)
        return backend

    @property
    def job(self) -> Job:
        assert self.recipe.cluster
        return Job(self.recipe.learner, self.model, self.config, self.recipe.cluster.learners)

    @property
    def eval_rules(self) -> Rules:
        settings, params = self.recipe.eval, self.rules.params
        temperature = params.temperature if settings.temperature is None else settings.temperature
        params = replace(params, temperature=temperature, top_p=settings.top_p, top_k=settings.top_k)
        return replace(self.rules, params=params)

    def get_ready_to_train(self) -> None:
        """Checks what evaluation has no use for, and that all of its models can fit the device."""
        recipe, toolbox, grader = self.recipe, self.runner.toolbox, self.runner.grader
        if recipe.sandbox.changed() and not (toolbox.services.has_sandboxes or grader.services.has_sandboxes):
            raise InputError("`sandbox` has settings, but no tool or reward of the recipe runs code in one")
        if recipe.eval.endpoint:
            raise InputError("eval.endpoint is for `strop eval`. Training evaluates the model that it trains.")
        check_own_code(self.algorithm)
        teachers = [path for path in set(self.teachers.paths.values()) if not self.scorer_of(path)]
        has_reference = bool(self.algorithm.kl_weight) and not self.scorer_of(self.model.path)
        configs = tuple(map(files.load_config, teachers))
        self.memory = replace(self.memory, learns=True, teachers=configs, has_reference=has_reference)
        if recipe.cluster:
            assert self.backend
        self.require_fit()

    def require_fit(self) -> None:
        if self.knows_card:
            self.memory.require_fit()

    def scorer_of(self, path: str) -> ScorerSettings | None:
        """The servers that have this teacher or reference, if any."""
        own = self.recipe.model.path if path == self.model.path else None
        return next(
            (each for each in self.recipe.scorers if each.model == own or checkpoints.weights_of(each.model) == path),
            None,
        )

    def pin_base(self, run: RunFolder) -> None:
        if self._is_from_a_run:
            self._use_weights(str(checkpoints.pin_base(run, Path(self.model.path)).resolve()))

    def _use_weights(self, path: str) -> None:
        self.model = self.model.model_copy(update={"path": path})

    def _find_eyes(self) -> Processor | str:
        """Or else why this run can have no images."""
        teachers = [checkpoints.weights_of(each.path) for each in self.recipe.algorithm.teacher]
        if (kind := self.config.model_type) not in files.WITH_VISION:
            return f"strop gives none to a {kind} model. It does to: {', '.join(files.WITH_VISION)}"
        if self.recipe.sampler.use != "embedded" or self.recipe.scorers:
            return "only the embedded sampler takes images, and no server"
        if any(files.load_config(path).model_type != kind for path in teachers):
            return f"a teacher is not a {kind} model too"
        return Processor(self.model.path, self.model.vision.processor)

    def prompt_ids(self, task: Task) -> list[int]:
        toolbox = self.runner.toolbox
        return self.chat.start(task.prompt, toolbox.schemas(toolbox.chosen(task.tools))).ids

    def demonstrate(self, task: Conversation) -> Episode:
        toolbox = self.runner.toolbox
        schemas = task.schemas or toolbox.schemas(toolbox.chosen(task.tools))
        chat = self._chat_for(bool(schemas or self.recipe.tools), task.thinking)
        chat.check_tools(schemas)
        return demonstrated(task, chat, schemas)

    def _chat_for(self, has_tools: bool, thinking: bool | None) -> Chat:
        if (has_tools, thinking) not in self._chats:
            settings = self.recipe.chat.model_copy(deep=True)
            if thinking is not None:
                if "enable_thinking" not in self.chat.template.source:
                    raise InputError(
                        "the chat template cannot turn thinking on or off. Set `data.thinking_field: null`."
                    )
                settings.template_args["enable_thinking"] = thinking
            tool_format, end_ids = self._format if has_tools else None, files.load_end_ids(self.model.path)
            self._chats[has_tools, thinking] = Chat(
                self.tokenizer, settings, tool_format, end_ids, self._today, self._eyes
            )
        return self._chats[has_tools, thinking]

    def _context_tokens(self) -> int:
        most = files.longest_context(self.config)
        tokens = self.recipe.rollout.max_context_tokens or min(_DEFAULT_CONTEXT_TOKENS, most or _DEFAULT_CONTEXT_TOKENS)
        if most and tokens > most:
            raise InputError(f"rollout.max_context_tokens is {tokens:,}, and the model was made for at most {most:,}")
        return tokens

    def _check_cache_size(self) -> None:
        sampler, tokens = self.recipe.sampler, self.rules.max_context_tokens
        if sampler.cache_gb and self.knows_card and tokens > (capacity := cache_capacity(sampler, self.memory.budget)):
            raise InputError(
                f"sampler.cache_gb holds {capacity:,} tokens, less than one context of {tokens:,}. Raise it."
            )
