"""One episode, as a client of the gateway has it.

A client sends back its own rendering of what it was told. Where that is still the same conversation, the messages that
were really written take its place, and so the episode goes on from their tokens.
"""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jsonschema
from referencing import Registry

from strop.agents.policy import EpisodeOver, Policy
from strop.apis.body import Memory
from strop.apis.exchange import Answer, ContextFull, Json, Question, Refusal, Unsupported
from strop.apis.routes import Show
from strop.episodes.episode import Call, Episode, Message
from strop.errors import InputError, Outage, shorten

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Branch:
    seen: list[Any]
    """The essence of each message, as the client knows it."""
    messages: list[Message]
    is_faulty: bool
    """Its last turn is one that a provider's model would not have given."""


class GatewaySession:
    name = "policy"

    def __init__(self, episode: Episode, policy: Policy, ignored: Collection[str]) -> None:
        self.id, self.key = secrets.token_hex(8), f"sk-strop-{secrets.token_urlsafe(24)}"
        self.episode, self.policy, self.ignored = episode, policy, ignored
        self.memory: Memory = {}
        self.failure: Exception | None = None
        """Ours. The agent sees only a status, and may take no notice."""
        self.refusal = ""
        self.grace_s = 0.0
        """How long the agent has to end, once it has been told that the episode is over."""
        self._branches: list[_Branch] = []
        self._turns: set[asyncio.Task[Answer]] = set()
        self._is_closed = False

    @property
    def was_let_down(self) -> bool:
        """Whether the context is full, or a branch has ended in a faulty turn."""
        extended = {id(message) for branch in self._branches for message in branch.messages[:-1]}
        is_full = self.episode.stop_reason == "max_context"
        return is_full or any(each.is_faulty and id(each.messages[-1]) not in extended for each in self._branches)

    async def answer(self, question: Question, show: Show | None) -> Answer:
        self._check(question)
        seen = list(map(_essence, question.messages))
        known = self._recognise(question.messages, seen)
        asked = replace(question, messages=[*known, *question.messages[len(known) :]])
        self._turns.add(turn := asyncio.create_task(self._write(asked, seen)))
        try:
            return await turn
        except asyncio.CancelledError:
            if self._is_closed:
                raise _over() from None
            raise
        finally:
            self._turns.discard(turn)

    def refused(self, refusal: Refusal) -> None:
        if refusal.status < 500 and refusal.code not in ("episode_over", "context_length_exceeded"):
            cure = f" To drop it, set `agent.ignore: [{refusal.param}]`." * isinstance(refusal, Unsupported)
            self.refusal = f"The gateway refused a request: {refusal}{cure}"
            log.warning("%s", self.refusal)

    def close(self) -> None:
        """Nothing may be added to an episode while it is graded."""
        self._is_closed = True
        for turn in self._turns:
            turn.cancel()

    async def _write(self, question: Question, seen: list[Any]) -> Answer:
        asked_at = time.monotonic()
        try:
            answer = await self.policy.answer(question)
        except EpisodeOver:
            self.policy.note_results(question.messages, asked_at)
            if question.messages[: len(self.episode.messages)] == self.episode.messages:
                self.episode.messages = question.messages
            self.policy.clock.end_in(self.grace_s)
            raise _over() from None
        except ContextFull:
            self.policy.note_results(question.messages, asked_at)
            raise
        except InputError as error:
            raise Refusal(400, str(error)) from None
        except Exception as error:
            self.failure = error
            self.policy.clock.end_in(0)
            raise Refusal(503 if isinstance(error, Outage) else 500, shorten(str(error))) from None
        self.policy.note_results(question.messages, asked_at)
        calls_before = len(self.episode.calls)
        shown = self._shown(question, answer)
        is_faulty = bool(answer.cut_by) or len(self.episode.calls) > calls_before
        self._branches.append(_Branch([*seen, _essence(shown)], [*question.messages, answer.message], is_faulty))
        return replace(answer, message=shown)

    def _check(self, question: Question) -> None:
        if self._is_closed:
            raise _over()
        if question.task is not None:
            raise Unsupported("task", "an episode already has one")
        for option, value in question.sampling.items():
            if option == "seed":
                raise Unsupported(option, "each episode has its own, or a group's would all be alike")
            if value != (own := getattr(self.policy.rules.params, option)):
                raise Unsupported(option, f"the recipe samples this episode with {own:g}")

    def _recognise(self, messages: list[Message], seen: list[Any]) -> list[Message]:
        """Many clients have nowhere to keep reasoning, so only a change to it counts as an edit."""
        fitting = [
            branch.messages
            for branch in reversed(self._branches)
            if branch.seen == seen[: len(branch.seen)]
            and all(
                _thought(theirs) in ("", _thought(ours))
                for theirs, ours in zip(messages, branch.messages, strict=False)
            )
        ]
        # Turns that look alike to the client may differ in their reasoning. The ids of their calls tell them apart.
        return max(fitting, key=lambda own: (len(own), _ids(own) == _ids(messages[: len(own)])), default=[])

    def _shown(self, question: Question, answer: Answer) -> Message:
        """No API can carry a call that is not well formed, so a turn with one is shown as the text that it is."""
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in question.tools}
        calls = [(call, call["function"]["name"]) for call in answer.message.get("tool_calls", ())]
        broken = [
            (call, name)
            for call, name in calls
            if "error" in call or (name in question.strict and not _fits(call, schemas[name]))
        ]
        wrong = broken or [(call, name) for call, name in calls if name not in schemas]
        self.episode.calls += [Call(shorten(name, 64), "malformed", id=call["id"]) for call, name in wrong]
        if broken:
            return {key: each for key, each in answer.message.items() if key != "tool_calls"} | {"content": answer.said}
        for call in (call for call, name in calls if name in schemas):
            self.policy.expect_result(call)
        return answer.message


def _over() -> Refusal:
    return Refusal(400, "The episode is over, and takes no more turns.", code="episode_over")


def _essence(message: Message) -> Any:
    """What survives a client: not the ids of calls, the layout of their arguments, or space around a reply."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return "assistant", message["content"].strip(), [(call["name"], json.loads(call["arguments"])) for call in calls]


def _thought(message: Message) -> str:
    return str(message.get("reasoning_content", "")).strip()


def _ids(messages: list[Message]) -> list[str]:
    return [call["id"] for message in messages for call in message.get("tool_calls", ())]


def _fits(call: Json, schema: Json) -> bool:
    with contextlib.suppress(Exception):  # a schema that is not valid promises nothing
        # A strict schema has to require every argument, even one that has a default.
        needed = [name for name in schema.get("required", ()) if "default" not in schema["properties"][name]]
        validator = jsonschema.Draft202012Validator(
            schema | {"required": needed}, registry=Registry()
        )  # an empty one fetches no $ref
        return bool(validator.is_valid(json.loads(call["function"]["arguments"])))
    return True
