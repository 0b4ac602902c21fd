"""The gateway's side of one episode: it turns a client's requests into turns of that episode's policy.

A client sends back its own rendering of the replies that it got. Where that is still the same conversation, the
messages that the policy really wrote take its place, and so the episode goes on from their tokens instead of forking.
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
from strop.apis.body import ResponseStore
from strop.apis.exchange import ApiError, ContextFull, Json, TurnRequest, TurnResult, Unsupported
from strop.apis.routes import StreamCallback
from strop.episodes.episode import Call, Episode, Message
from strop.errors import InputError, Outage, shorten

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Branch:
    """A conversation that ends with one of the policy's turns."""

    fingerprints: list[Any]
    """The `_fingerprint` of each message, as the client knows it."""
    messages: list[Message]
    """The messages as the policy has them."""
    is_faulty: bool
    """Whether its last turn was cut short or made a wrong call, which a provider's model would not have done."""


class GatewaySession:
    """One episode as the gateway serves it. It is the `Service` behind that episode's URL."""

    name = "policy"

    def __init__(self, episode: Episode, policy: Policy, ignored: Collection[str]) -> None:
        self.id = secrets.token_hex(8)
        self.key = f"sk-strop-{secrets.token_urlsafe(24)}"
        self.episode = episode
        self.policy = policy
        self.ignored = ignored
        self.memory: ResponseStore = {}
        self.failure: Exception | None = None
        """An error on strop's side, to be raised later. The agent sees only an HTTP status, and may ignore it."""
        self.last_refusal = ""
        """Why a request of the agent's was last refused, if one was."""
        self.grace_s = 0.0
        """How long the agent has to end, once it has been told that the episode is over."""
        self._branches: list[_Branch] = []
        self._running_turns: set[asyncio.Task[TurnResult]] = set()
        self._is_closed = False

    @property
    def policy_is_at_fault(self) -> bool:
        """Whether the policy can explain an agent's failure: the context is full, or a branch ends in a faulty turn."""
        if self.episode.stop_reason == "max_context":
            return True
        continued = {id(message) for branch in self._branches for message in branch.messages[:-1]}
        return any(branch.is_faulty and id(branch.messages[-1]) not in continued for branch in self._branches)

    async def answer(self, request: TurnRequest, show: StreamCallback | None) -> TurnResult:
        self._check(request)
        fingerprints = [_fingerprint(message) for message in request.messages]
        known = self._recorded_prefix(request.messages, fingerprints)
        request = replace(request, messages=[*known, *request.messages[len(known) :]])
        turn = asyncio.create_task(self._sample_turn(request, fingerprints))
        self._running_turns.add(turn)
        try:
            return await turn
        except asyncio.CancelledError:
            if self._is_closed:
                raise _episode_over() from None
            raise
        finally:
            self._running_turns.discard(turn)

    def count_tokens(self, request: TurnRequest) -> int:
        return self.policy.count_tokens(request)

    def refused(self, refusal: ApiError) -> None:
        if refusal.status >= 500 or refusal.code in ("episode_over", "context_length_exceeded"):
            return
        self.last_refusal = f"The gateway refused a request: {refusal}"
        if isinstance(refusal, Unsupported):
            self.last_refusal += f" To drop it, set `agent.ignore: [{refusal.param}]`."
        log.warning("%s", self.last_refusal)

    def close(self) -> None:
        """Cancel running turns and refuse new ones, since nothing may be added to an episode while it is graded."""
        self._is_closed = True
        for turn in self._running_turns:
            turn.cancel()

    async def _sample_turn(self, request: TurnRequest, fingerprints: list[Any]) -> TurnResult:
        received_at = time.monotonic()
        try:
            result = await self.policy.sample_turn(request)
        except EpisodeOver:
            self.policy.record_results(request.messages, received_at)
            if request.messages[: len(self.episode.messages)] == self.episode.messages:
                self.episode.messages = request.messages  # they add the results of the last turn's calls
            self.policy.timer.expire_in(self.grace_s)
            raise _episode_over() from None
        except ContextFull:
            self.policy.record_results(request.messages, received_at)
            raise
        except InputError as error:
            raise ApiError(400, str(error)) from None
        except Exception as error:
            self.failure = error
            self.policy.timer.expire_in(0)
            raise ApiError(503 if isinstance(error, Outage) else 500, shorten(str(error))) from None
        self.policy.record_results(request.messages, received_at)
        message, has_wrong_calls = self._screen_calls(request, result)
        is_faulty = bool(result.cut_by) or has_wrong_calls
        branch = _Branch([*fingerprints, _fingerprint(message)], [*request.messages, result.message], is_faulty)
        self._branches.append(branch)
        return replace(result, message=message)

    def _check(self, request: TurnRequest) -> None:
        if self._is_closed:
            raise _episode_over()
        if request.task is not None:
            raise Unsupported("task", "an episode already has one")
        for option, value in request.sampling.items():
            if option == "seed":
                raise Unsupported(option, "each episode has its own, or a group's would all be alike")
            recipe_value = getattr(self.policy.limits.params, option)
            if value != recipe_value:
                raise Unsupported(option, f"the recipe samples this episode with {recipe_value:g}")

    def _recorded_prefix(self, messages: list[Message], fingerprints: list[Any]) -> list[Message]:
        """Return the policy's own messages of the longest branch that the client's messages continue."""
        candidates = [
            branch.messages
            for branch in reversed(self._branches)
            if branch.fingerprints == fingerprints[: len(branch.fingerprints)]
            and not _edits_reasoning(messages, branch.messages)
        ]

        def rank(candidate: list[Message]) -> tuple[int, bool]:
            # Turns that look alike to the client may differ in their reasoning. The ids of their calls tell them apart.
            return len(candidate), _call_ids(candidate) == _call_ids(messages[: len(candidate)])

        return max(candidates, key=rank, default=[])

    def _screen_calls(self, request: TurnRequest, result: TurnResult) -> tuple[Message, bool]:
        """Record a turn's wrong calls and expect the others. Return the client's message, and whether any was wrong.

        No API can carry a call that is not well formed, so a turn with one reaches the client as the text that it is.
        A well-formed call of an unknown tool is passed on.
        """
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in request.tools}
        calls = result.message.get("tool_calls", ())
        malformed = [call for call in calls if _is_malformed(call, schemas, request.strict)]
        wrong = malformed or [call for call in calls if call["function"]["name"] not in schemas]
        for call in wrong:
            self.episode.calls.append(Call(shorten(call["function"]["name"], 64), "malformed", id=call["id"]))
        if malformed:
            message = {key: value for key, value in result.message.items() if key != "tool_calls"}
            return message | {"content": result.text}, True
        for call in calls:
            if call["function"]["name"] in schemas:
                self.policy.expect_result(call)
        return result.message, bool(wrong)


def _episode_over() -> ApiError:
    return ApiError(400, "The episode is over, and takes no more turns.", code="episode_over")


def _fingerprint(message: Message) -> Any:
    """Return what any client keeps of a message: not its calls' ids, their arguments' layout, or space around it."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return "assistant", message["content"].strip(), calls


def _edits_reasoning(sent: list[Message], recorded: list[Message]) -> bool:
    """Many clients have nowhere to keep reasoning, so leaving it out is no edit. Changing it is."""
    pairs = zip(map(_reasoning_of, sent), map(_reasoning_of, recorded), strict=False)
    return any(theirs not in ("", ours) for theirs, ours in pairs)


def _reasoning_of(message: Message) -> str:
    return str(message.get("reasoning_content", "")).strip()


def _call_ids(messages: list[Message]) -> list[str]:
    return [call["id"] for message in messages for call in message.get("tool_calls", ())]


def _is_malformed(call: Json, schemas: dict[str, Json], strict_tools: Collection[str]) -> bool:
    name = call["function"]["name"]
    return "error" in call or (name in strict_tools and not _fits_schema(call, schemas[name]))


def _fits_schema(call: Json, schema: Json) -> bool:
    with contextlib.suppress(Exception):  # a schema that is not valid promises nothing
        # A strict schema has to require every argument, even one that has a default.
        required = [name for name in schema.get("required", ()) if "default" not in schema["properties"][name]]
        # With an empty registry, a `$ref` is never fetched.
        validator = jsonschema.Draft202012Validator(schema | {"required": required}, registry=Registry())
        return bool(validator.is_valid(json.loads(call["function"]["arguments"])))
    return True
