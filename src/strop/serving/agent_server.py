"""`strop serve`: each request is an episode of the recipe's agent, whose tools run here."""

import itertools
import logging
import secrets
from collections.abc import Collection
from dataclasses import asdict, replace

from starlette.types import Receive, Scope, Send

from strop.agents.rules import Rules
from strop.agents.runner import begun
from strop.apis.body import Memory
from strop.apis.exchange import Answer, ContextFull, Question, Refusal, Unsupported
from strop.apis.routes import Exchange, Show
from strop.config.plan import Plan
from strop.config.recipe import Recipe
from strop.data.tasks import Task, task_of
from strop.data.values import plain_row
from strop.episodes.episode import Episode
from strop.episodes.messages import images_of
from strop.errors import InputError, RunError
from strop.sampling.sampler import Generator
from strop.services.server import Listener
from strop.serving.live import Live

log = logging.getLogger(__name__)

_CUTS = ("max_tokens", "max_context", "max_turns")


def for_serving(recipe: Recipe) -> Recipe:
    """On this machine, with nothing to grade, and with a real user."""
    if recipe.agent.use == "outside":
        raise InputError("agent: an outside agent cannot be served. To serve the model, add agent=null.")
    if recipe.eval.endpoint:
        raise InputError("eval.endpoint is for `strop eval`.")
    return recipe.model_copy(update={"reward": [], "user": None, "cluster": None})


class AgentServer:
    ignored: Collection[str] = ()

    def __init__(self, plan: Plan, sampler: Generator, listener: Listener, name: str) -> None:
        self.name, self._plan, self._sampler, self._listener = name, plan, sampler, listener
        self._numbers = itertools.count(1)

    @property
    def memory(self) -> Memory:
        """Nothing is kept from one request to the next."""
        return {}

    async def app(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(scope, receive, send).handle(self._route)

    async def answer(self, question: Question, show: Show | None) -> Answer:
        plan, rules = self._plan, self._rules(question)
        try:
            episode = begun(task := self._task(question))
            is_plain = plan.recipe.agent.is_built_in and not plan.runner.toolbox.chosen(task.tools)
            sampler = Live(self._sampler, episode, plan.prompts.chat, show, is_plain) if show else self._sampler
            await plan.runner.play(sampler, episode, task, rules)
        except InputError as error:
            raise Refusal(400, str(error)) from None
        except RunError as error:
            log.error("%s", error)
            raise Refusal(500, "The agent failed. The server's log has the cause.") from None
        if episode.stop_reason == "outage":
            raise Refusal(503, f"A service is down: {episode.notes['outage']}")
        if not episode.turns:
            raise ContextFull(rules.max_context_tokens)
        return _answer(episode)

    def refused(self, refusal: Refusal) -> None:
        pass

    async def _route(self, exchange: Exchange) -> None:
        if refusal := self._listener.refusal(exchange.request.headers):
            raise Refusal(*refusal)
        await exchange.converse(self, exchange.path)

    def _rules(self, question: Question) -> Rules:
        if question.tools or question.calls != "any":
            raise Unsupported("tools", "this agent has its own, and runs them on the server")
        if question.stop:
            raise Unsupported("stop", "it could cut the agent's calls short")
        rules, sampling = self._plan.eval_rules, dict(question.sampling)
        seed, most = sampling.pop("seed", secrets.token_hex()), rules.params.max_tokens
        params = replace(rules.params, max_tokens=min(question.max_tokens or most, most), **sampling)
        return replace(rules, params=params).reseeded("serve", seed)

    def _task(self, question: Question) -> Task:
        data, toolbox, messages = self._plan.data, self._plan.runner.toolbox, question.messages
        is_bare = len(messages) == 1 and messages[0]["role"] == "user" and not images_of(messages[0])
        row = plain_row(question.task or {}) | {data.prompt_field: messages[0]["content"] if is_bare else messages}
        task = task_of(row, f"request {next(self._numbers)}", data)
        task = replace(task, tools=toolbox.for_row(row, task.tools)) if question.task else task
        toolbox.check_row(row, toolbox.chosen(task.tools))
        return task


def _answer(episode: Episode) -> Answer:
    whole = {
        "messages": episode.messages,
        "calls": list(map(asdict, episode.calls)),
        "stop_reason": episode.stop_reason,
    }
    message = {"role": "assistant", "content": episode.reply}
    last = next(each for each in reversed(episode.messages) if each["role"] == "assistant")
    return Answer(
        message | {key: last[key] for key in last.keys() & {"reasoning_content"}},
        episode.reply,
        sum(len(segment.ids) for segment in episode.segments) - episode.sampled_tokens,
        episode.sampled_tokens,
        episode.stop_reason if episode.stop_reason in _CUTS else None,  # type: ignore[arg-type]
        extra={"episode": whole},
    )
