"""The handle through which an agent talks to the model and the tools. It enforces the episode's limits."""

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
from strop.chat.chat import Chat
from strop.chat.formats import Schema
from strop.episodes.episode import Call, Episode, Message, StopReason
from strop.episodes.messages import checked
from strop.tools.toolbox import Request, Tools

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
        if self.is_over:
            raise EpisodeOver
        if not self.turns_left:
            self._end("max_turns")
        number = next(self._numbers)
        self._turns_begun += 1
        try:
            with self.clock.paused():
                answer = await self._writer.write(question, self.rules.reseeded(number), number)
        except BaseException as error:
            self._turns_begun -= 1
            if isinstance(error, ContextFull):  # until the agent goes on with a shorter history
                episode.stop_reason = "max_context"
            raise
        episode.messages, episode.reply = [*question.messages, answer.message], answer.said
        if not self.is_over:
            episode.stop_reason = answer.cut_by or "finished"
        return answer

    async def run_tools(self, message: Message) -> list[Message]:
        """Runs a message's calls in parallel, and returns a tool message for each."""
        if not (calls := checked([message])[0].get("tool_calls")):
            return []
        if self._episode.stop_reason == "tool_ended":
            raise EpisodeOver
        for call in calls:
            self._awaited.pop(call.get("id"), None)
        with self.clock.paused():
            results = await self._tools.run(
                [
                    Request(each["function"]["name"], json.loads(each["function"]["arguments"]), each.get("error"))
                    for each in calls
                ]
            )
        replies = [
            {
                "role": "tool",
                "tool_call_id": call.get("id", ""),
                "name": call["function"]["name"],
                "content": self._chat.shown(result.text, self.turns_left),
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
            if awaited := self._awaited.pop(message.get("tool_call_id", ""), None):
                name, since = awaited
                has_failed = message.get("is_error") or _AN_ERROR.match(message["content"])
                self._episode.calls.append(Call(name, "error" if has_failed else "ok", asked_at - since))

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
        self._episode.stop_reason, self.is_over = reason, True
        raise EpisodeOver
