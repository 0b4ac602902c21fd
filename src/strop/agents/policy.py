"""The handle through which an agent talks to the model and the tools. It enforces the episode's limits."""

import asyncio
import copy
import itertools
import json
import re
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from strop.agents.rules import Clock, Rules
from strop.agents.user import User
from strop.agents.writer import Writer
from strop.apis.exchange import Answer, ContextFull, Question
from strop.chat.calls import Schema
from strop.chat.chat import Chat
from strop.episodes.episode import Call, Episode, Message, StopReason
from strop.episodes.messages import checked, text_of
from strop.tools.toolbox import Request, Tools

_MAX_OVERFLOWS = 8
"""In a row. They use up no turn, so an agent could try for ever."""
_AN_ERROR = re.compile(r"\s*(an )?error\b", re.I)
"""OpenAI's APIs have no flag for a call that failed. This is how LangGraph and the Agents SDK begin its result."""


class EpisodeOver(BaseException):
    """Unwinds an agent at a limit. Not an Exception, so that an agent's own retry loop cannot swallow it."""


class AgentFailed(Exception):
    """Its text is the agent's traceback, or what it last said."""


class Policy:
    def __init__(
        self,
        episode: Episode,
        chat: Chat,
        writer: Writer,
        tools: Tools,
        schemas: list[Schema],
        rules: Rules,
        user: User | None,
    ) -> None:
        self.prompt: list[Message] = copy.deepcopy(episode.messages)
        """The task's messages."""
        self.base_url = self.api_key = ""
        """Where the gateway has this episode."""
        self.rules, self.clock, self.is_over = rules, Clock(), False
        self._episode, self._chat, self._writer = episode, chat, writer
        self._tools, self._schemas, self._user = tools, schemas, user
        self._turns_begun, self._numbers = 0, itertools.count()
        self._settled, self._overflows = asyncio.Event(), 0
        self.was_stopped = False
        """Whether the agent has been told that it is over."""
        self._awaited: dict[str, tuple[str, float]] = {}

    @property
    def tools(self) -> list[Schema]:
        """The recipe's tools for this task, as the OpenAI API describes them."""
        return copy.deepcopy(self._schemas)

    async def chat(self, messages: Sequence[Message]) -> Message:
        """Samples the assistant's next message. A history that was edited forks the episode."""
        try:
            return copy.deepcopy((await self.answer(Question(checked(messages), self._schemas))).message)
        except ContextFull:
            self._end("max_context")

    async def answer(self, question: Question) -> Answer:
        """A turn that fails or is cancelled is not counted."""
        episode = self._episode
        while not self.turns_left and self._turns_begun > len(episode.turns):  # those are allowed to finish
            self._settled.clear()
            await self._settled.wait()
        if self.is_over:
            self._end(episode.stop_reason)
        if not self.turns_left:
            self._end("max_turns")
        number = next(self._numbers)
        self._turns_begun += 1
        try:
            with self.clock.paused():
                answer = await self._writer.write(question, self.rules.reseeded(number), _label(number, question))
        except BaseException as error:
            self._turns_begun -= 1
            if isinstance(error, ContextFull):  # until the agent goes on with a shorter history
                episode.stop_reason, self._overflows = "max_context", self._overflows + 1
                self.is_over |= self._overflows == _MAX_OVERFLOWS
            raise
        finally:
            self._settled.set()
        self._overflows = 0
        episode.messages, episode.reply = [*question.messages, answer.message], answer.said
        if not self.is_over:
            episode.stop_reason = answer.cut_by or "finished"
        return answer

    async def run_tools(self, message: Message) -> list[Message]:
        """Runs a message's calls in parallel, and returns a tool message for each."""
        if not (calls := checked([message])[0].get("tool_calls")):
            return []
        if self._episode.stop_reason == "tool_ended":
            self._end("tool_ended")
        for call in calls:
            self._awaited.pop(call.get("id"), None)
        with self.clock.paused():
            results = await self._tools.run(list(map(_request, calls)))
        replies = [
            {
                "role": "tool",
                "tool_call_id": call.get("id", ""),
                "name": call["function"]["name"],
                "content": self._chat.shown(result.text, result.images, self.turns_left),
            }
            for call, result in zip(calls, results, strict=True)
        ]
        self._episode.messages += copy.deepcopy(replies)
        if any(result.done for result in results):
            self._episode.stop_reason, self.is_over = "tool_ended", True
        return replies

    def expect_result(self, call: dict[str, Any]) -> None:
        """Of a call that the agent is to run by itself."""
        self._awaited[call["id"]] = call["function"]["name"], time.monotonic()

    def note_results(self, messages: Sequence[Message], asked_at: float) -> None:
        """Such a call goes on the record when its result comes back, since only that shows that it ran."""
        for message in messages:
            if awaited := self._awaited.pop(id := message.get("tool_call_id", ""), None):
                name, since = awaited
                has_failed = message.get("is_error") or _AN_ERROR.match(text_of(message))
                self._episode.calls.append(Call(name, "error" if has_failed else "ok", asked_at - since, id=id))

    def note_last_calls(self) -> None:
        """An agent that has ended well has run them, and made a result its answer."""
        self._episode.calls += [Call(name, "ok", id=id) for id, (name, _) in self._awaited.items()]

    async def ask_user(self, messages: Sequence[Message]) -> list[Message]:
        """The simulated user's next message. None if there is no such user, it is done, or the turn was cut."""
        episode = self._episode
        if not self._user or episode.stop_reason != "finished":
            return []
        with self.clock.paused():
            replies = await self._user.reply(episode, checked(messages))
        episode.messages += copy.deepcopy(replies)
        return replies

    @property
    def turns_left(self) -> int:
        return self.rules.max_turns - self._turns_begun

    def tokens(self, messages: Sequence[Message]) -> int:
        """The length of the context that `chat` would sample in."""
        return self._writer.tokens(Question(checked(messages), self._schemas))

    def _end(self, reason: StopReason) -> NoReturn:
        self._episode.stop_reason, self.is_over, self.was_stopped = reason, True, True
        raise EpisodeOver


def _label(number: int, question: Question) -> str:
    """For the ids of a turn's calls. A history from another episode has such ids too, and clients mix up equal ones."""
    taken, label = " ".join(str(each.get("tool_call_id")) for each in question.messages), str(number)
    while f"call_{label}_" in taken:
        label += "b"
    return label


def _request(call: dict[str, Any]) -> Request:
    function = call["function"]
    return Request(function["name"], json.loads(function["arguments"]), call.get("error"), str(call.get("id", "")))
