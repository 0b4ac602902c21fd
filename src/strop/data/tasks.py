"""Turns rows into tasks, and gives them their order."""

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
from strop.data.images import illustrated
from strop.data.sources import SourceSettings, rows
from strop.data.values import optional, plain_row, required
from strop.episodes.episode import Message
from strop.episodes.messages import checked
from strop.errors import InputError, shorten
from strop.settings import OneOrMany, Settings


class DataSettings(Settings):
    train: Annotated[list[SourceSettings], OneOrMany] = pydantic.Field(min_length=1)
    eval: Annotated[list[SourceSettings], OneOrMany] = pydantic.Field(default_factory=list)
    prompt_field: str = "prompt"
    answer_field: str = "answer"
    tools_field: str | None = "tools"
    teacher_field: str = "teacher"
    messages_field: str = "messages"
    thinking_field: str | None = "enable_thinking"
    images_field: str | None = "images"
    system_prompt: str | None = None
    examples: list[Message] = pydantic.Field(default_factory=list)
    """Messages to put before every row's own."""
    max_prompt_tokens: pydantic.PositiveInt | None = None
    overlong: Literal["error", "drop"] = "error"

    @pydantic.field_validator("examples")
    @classmethod
    def _are_messages(cls, examples: list[Message]) -> list[Message]:
        return checked(examples) if examples else []

    @pydantic.field_validator("eval")
    @classmethod
    def _unweighted(cls, sources: list[SourceSettings]) -> list[SourceSettings]:
        if any(source.weight for source in sources):
            raise ValueError("`weight` is for training sources; evaluation takes every row once")
        return sources


@dataclass(frozen=True)
class Task:
    row: dict[str, Any]
    origin: str
    prompt: list[Message]
    tools: list[str] | None
    """The names that the row asks for. None means all."""


class Tasks:
    def __init__(
        self,
        settings: DataSettings,
        split: Literal["train", "eval"],
        accept: Callable[[Task], bool] = bool,
        parse: Callable[[dict[str, Any], str, DataSettings, Path], Task] | None = None,
        read: Callable[[SourceSettings, str], Rows] = rows,
    ) -> None:
        """`accept` sees every task. It may raise an InputError, or return False to drop the task."""
        self.sources: list[list[Task]] = []
        self.dropped: list[str] = []
        for source in getattr(settings, split):
            self.sources.append(tasks := [])
            folder = Path(source.use).parent if source.kind == "file" else Path()
            for origin, value in read(source, "train" if split == "train" else "test"):
                try:
                    if accept(task := (parse or task_of)(plain_row(value), origin, settings, folder)):
                        tasks.append(task)
                    else:
                        self.dropped.append(origin)
                except InputError as error:
                    raise InputError(f"{origin}: {error}") from None
            if not tasks:
                name = getattr(source.use, "__name__", source.use)
                raise InputError(f"data.{split}: {name} has no rows{' that are short enough' * bool(self.dropped)}")
        self.all = [task for tasks in self.sources for task in tasks]
        given = [source.weight for source in getattr(settings, split)]
        self._weights = [each or 1.0 for each in given] if any(given) else [float(len(each)) for each in self.sources]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the content alone: it survives moving a file, or saving it in another format."""
        digest = hashlib.sha256(repr(self._weights).encode())
        for task in self.all:
            digest.update(json.dumps([task.row, task.prompt, task.tools], sort_keys=True).encode())
        return f"{len(self.all):,} rows ({digest.hexdigest()[:12]})"

    def order(self, seed: int) -> Iterator[Task]:
        """Endless, and a function of the seed alone, so that a checkpoint has only numbers to keep."""
        streams = [_shuffled(tasks, f"{seed}/{index}") for index, tasks in enumerate(self.sources)]
        return (next(streams[index]) for index in _in_turn(self._weights))


def _shuffled(tasks: Sequence[Task], seed: str) -> Iterator[Task]:
    for epoch in itertools.count():
        yield from random.Random(f"{seed}/{epoch}").sample(tasks, len(tasks))


def _in_turn(weights: Sequence[float]) -> Iterator[int]:
    """Smooth weighted round robin: every stretch has each source in nearly its exact share."""
    credit = [0.0] * len(weights)
    while True:
        credit = [owed + weight for owed, weight in zip(credit, weights, strict=True)]
        yield (index := credit.index(max(credit)))
        credit[index] -= sum(weights)


def task_of(row: dict[str, Any], origin: str, settings: DataSettings, folder: Path | None = None) -> Task:
    """Paths of images start at `folder`. Without one, no file is read."""
    prompt = required(row, settings.prompt_field, "data.prompt_field")
    if not isinstance(prompt, str | list):
        raise InputError(
            f"the field {settings.prompt_field!r} must be text or a list of messages, not {shorten(repr(prompt), 60)}"
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = illustrated(messages, row, settings.images_field, folder)
    if messages[-1]["role"] not in ("user", "tool"):
        raise InputError(f"the prompt must end with a user's message, not with the {messages[-1]['role']}'s")
    tools = optional(row, settings.tools_field, "data.tools_field")
    return Task(row, origin, with_preamble(messages, settings), tool_names(tools, settings))


def with_preamble(messages: list[Message], settings: DataSettings) -> list[Message]:
    """After the recipe's system prompt and examples."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    rest = messages[len(system) :]
    if settings.system_prompt:
        texts = [settings.system_prompt, *(message["content"] for message in system)]
        system = [{"role": "system", "content": "\n\n".join(texts)}]
    return [*system, *settings.examples, *rest]


def tool_names(tools: Any, settings: DataSettings) -> list[str] | None:
    if isinstance(tools, str):  # a CSV cell
        return tools.replace(",", " ").split() or None
    if tools is None or (isinstance(tools, list) and all(isinstance(name, str) for name in tools)):
        return tools
    raise InputError(
        f"the field {settings.tools_field!r} must list tool names. "
        "If it is something else, set `data.tools_field: null`."
    )
