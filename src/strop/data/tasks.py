"""Turns rows into tasks, and orders them for training. The recipe's `data` section is defined here."""

import functools
import hashlib
import itertools
import json
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from strop.data.files import Rows
from strop.data.images import with_images
from strop.data.sources import SourceSettings, rows
from strop.data.values import optional, plain_row, required
from strop.episodes.episode import Message
from strop.episodes.messages import normalize_messages
from strop.errors import InputError, shorten
from strop.settings import OneOrMany, Settings, refuse_unused


class DataSettings(Settings):
    """The recipe's `data`: where the rows come from, and what their fields are called.

    The whole row reaches tools, rewards and agents as `task`.
    """

    train: Annotated[list[SourceSettings], OneOrMany] = pydantic.Field(min_length=1)
    """The source of the training rows, or a list of sources. Without weights, an epoch has every row of every source
    once, shuffled by `seed`."""
    eval: Annotated[list[SourceSettings], OneOrMany] = pydantic.Field(default_factory=list)
    """The source of the held-out rows, or a list of sources. If it is set, evaluation runs at step 0 and at the end."""
    prompt_field: str = "prompt"
    """The row's field with its prompt: a string, or a list of OpenAI-style messages that ends with a user's or a
    tool's."""
    answer_field: str = "answer"
    """The row's field with the gold value that built-in rewards compare with. Dots reach into nested fields, as in
    `reward_model.ground_truth`."""
    tools_field: str | None = "tools"
    """A row that has this field gets only the tools that it names; in supervised training it may hold JSON schemas
    instead. `null` turns that off."""
    teacher_field: str = "teacher"
    """The row's field that names its teacher for distillation, if `algorithm.teacher` is a list of named teachers."""
    messages_field: str = "messages"
    """For supervised training, the row's field with its conversation: OpenAI-style messages, which may be JSON text.
    An assistant's message with `weight: 0` is only context."""
    thinking_field: str | None = "enable_thinking"
    """For supervised training, the row's field that turns reasoning on or off, for chat templates that take
    `enable_thinking`."""
    images_field: str | None = "images"
    """The row's field that lists its images, as paths (from the data file's folder), data URLs, Pillow images or bytes.
    Each takes the place of an `<image>` in the prompt; if there is none, they open the first user message."""
    system_prompt: str | None = None
    """A system prompt for every row. It goes before the text of a row's own system message."""
    examples: list[Message] = pydantic.Field(default_factory=list)
    """Few-shot messages that go after the system message and before every row's own messages."""
    max_prompt_tokens: pydantic.PositiveInt | None = None
    """A prompt with more tokens than this is overlong, and `overlong` says what happens to its row."""
    overlong: Literal["error", "drop"] = "error"
    """Whether a row whose prompt is too long, or fills the context, is an error or is dropped. `run.json` lists the
    training rows that were dropped."""

    @pydantic.field_validator("examples")
    @classmethod
    def _check_examples(cls, examples: list[Message]) -> list[Message]:
        return normalize_messages(examples) if examples else []

    @pydantic.field_validator("eval")
    @classmethod
    def _refuse_weights(cls, sources: list[SourceSettings]) -> list[SourceSettings]:
        if any(source.weight for source in sources):
            refuse_unused(["weight"], "on evaluation, which takes every row once")
        return sources


@dataclass(frozen=True)
class Task:
    """One row of a dataset, checked and ready for rollouts."""

    row: dict[str, Any]
    origin: str
    """Where the row is from, such as `train.csv line 7`."""
    prompt: list[Message]
    """The messages that an episode starts from, with the recipe's system prompt and examples."""
    tools: list[str] | None
    """The names of the tools that the row asks for. None means all."""


class Tasks:
    """All tasks of the training or the evaluation split, held in memory."""

    def __init__(
        self,
        settings: DataSettings,
        split: Literal["train", "eval"],
        accept: Callable[[Task], bool] = lambda task: True,
        parse: Callable[[dict[str, Any], str, DataSettings, Path], Task] | None = None,
        read: Callable[[SourceSettings, str], Rows] = rows,
    ) -> None:
        """Read every row with `read`, and turn it into a task with `parse`, which is `task_of` unless given.

        `accept` sees every task. It may raise an InputError, or return False to drop the task.
        """
        self.sources: list[list[Task]] = []
        """The tasks of each source."""
        self.dropped: list[str] = []
        """The origins of the rows that `accept` turned down."""
        parse = parse or task_of
        sources: list[SourceSettings] = getattr(settings, split)
        for source in sources:
            tasks = []
            folder = Path(str(source.use)).parent if source.kind == "file" else Path()
            for origin, value in read(source, "train" if split == "train" else "test"):
                try:
                    task = parse(plain_row(value), origin, settings, folder)
                    if accept(task):
                        tasks.append(task)
                    else:
                        self.dropped.append(origin)
                except InputError as error:
                    raise InputError(f"{origin}: {error}") from None
            if not tasks:
                name = getattr(source.use, "__name__", source.use)
                missing = "rows that are short enough" if self.dropped else "rows"
                raise InputError(f"data.{split}: {name} has no {missing}")
            self.sources.append(tasks)
        self.all = list(itertools.chain.from_iterable(self.sources))
        if any(source.weight for source in sources):
            self._weights = [source.weight or 1.0 for source in sources]
        else:
            self._weights = [float(len(tasks)) for tasks in self.sources]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the tasks and their weights. It survives moving a file, or saving it in another format."""
        digest = hashlib.sha256(repr(self._weights).encode())
        for task in self.all:
            digest.update(json.dumps([task.row, task.prompt, task.tools], sort_keys=True).encode())
        return f"{len(self.all):,} rows ({digest.hexdigest()[:12]})"

    def order(self, seed: int) -> Iterator[Task]:
        """Return the tasks in training order, epoch after epoch without end.

        The order depends on the seed alone, so a checkpoint has only positions in it to keep.
        """
        streams = [_shuffled(tasks, f"{seed}/{index}") for index, tasks in enumerate(self.sources)]
        return (next(streams[index]) for index in _weighted_round_robin(self._weights))


def _shuffled(tasks: Sequence[Task], seed: str) -> Iterator[Task]:
    for epoch in itertools.count():
        yield from random.Random(f"{seed}/{epoch}").sample(tasks, len(tasks))


def _weighted_round_robin(weights: Sequence[float]) -> Iterator[int]:
    """Yield indices without end, so evenly that any run of them has each in nearly its exact share."""
    deficits = [0.0] * len(weights)
    while True:
        deficits = [deficit + weight for deficit, weight in zip(deficits, weights, strict=True)]
        index = deficits.index(max(deficits))
        yield index
        deficits[index] -= sum(weights)


def task_of(row: dict[str, Any], origin: str, settings: DataSettings, folder: Path | None = None) -> Task:
    """Parse a row for RL, or raise an InputError. Paths of images start at `folder`; without one, no file is read."""
    prompt = required(row, settings.prompt_field, "data.prompt_field")
    if not isinstance(prompt, str | list):
        raise InputError(
            f"the field {settings.prompt_field!r} must be text or a list of messages, not {shorten(repr(prompt), 60)}"
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = with_images(messages, row, settings.images_field, folder)
    if messages[-1]["role"] not in ("user", "tool"):
        raise InputError(f"the prompt must end with a user's message, not with the {messages[-1]['role']}'s")
    tools = optional(row, settings.tools_field, "data.tools_field")
    return Task(row, origin, with_preamble(messages, settings), tool_names(tools, settings))


def with_preamble(messages: list[Message], settings: DataSettings) -> list[Message]:
    """Return the messages with the recipe's system prompt and few-shot examples put before them."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    rest = messages[len(system) :]
    if settings.system_prompt:
        texts = [settings.system_prompt, *(message["content"] for message in system)]
        system = [{"role": "system", "content": "\n\n".join(texts)}]
    return [*system, *settings.examples, *rest]


def tool_names(tools: Any, settings: DataSettings) -> list[str] | None:
    """Return the names in a row's tools field, or None if the row does not choose its tools."""
    if isinstance(tools, str):  # a CSV cell
        return tools.replace(",", " ").split() or None
    if tools is None or (isinstance(tools, list) and all(isinstance(name, str) for name in tools)):
        return tools
    raise InputError(
        f"the field {settings.tools_field!r} must list tool names. "
        "If it is something else, set `data.tools_field: null`."
    )
