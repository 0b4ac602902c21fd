"""Episodes with a real tokenizer, templates, tools and rewards, and a simulated sampler that follows a script."""

import asyncio
import contextlib
import functools

from tokenizers import AddedToken
from transformers import AutoTokenizer

from strop.agents.agent import find_agent
from strop.agents.episode_limits import EpisodeLimits
from strop.agents.runner import Runner
from strop.agents.settings import AgentSettings
from strop.agents.user import SimulatedUser, user_settings
from strop.chat.chat import Chat
from strop.chat.settings import ChatSettings
from strop.data.tasks import Task
from strop.episodes.episode import Episode
from strop.rewards.built_in import reward_settings
from strop.rewards.grader import Grader
from strop.rewards.reward import Context
from strop.sampling.sampler import Generation, SamplingParams
from strop.sandbox.settings import SandboxSettings
from strop.settings import listed
from strop.shared_services import Services
from strop.tools.built_in import tool_settings
from strop.tools.toolbox import Request, Toolbox
from support import tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LLAMA = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"]
_QWEN = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


@functools.cache
def _tokenizer():
    """SmolLM2's, with the control tokens of Llama 3 and Qwen3 added as their own tokenizers have them."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in _LLAMA], special_tokens=True)
    tokenizer.add_tokens([AddedToken(text, special=False, normalized=False) for text in _QWEN])
    return tokenizer


def tokenizer_with(template):
    """The one shared tokenizer, set to this chat template."""
    _tokenizer().chat_template = tiny.template(template)
    return _tokenizer()


@functools.cache
def chat_for(template, tool_format="auto", reasoning="template", **template_args):
    return Chat(tokenizer_with(template), ChatSettings(reasoning=reasoning, template_args=template_args), tool_format)


def official(template, messages, tools=None, ask=True, **template_args):
    """The ids that transformers itself gives for a conversation."""
    options = {"chat_template": tiny.template(template), "add_generation_prompt": ask, "return_dict": False}
    return _tokenizer().apply_chat_template(messages, tools, **options, **template_args)


class ScriptedSampler:
    """Each reply is text, or a list of ids. Text gets the end of the turn, unless it has a stop string."""

    def __init__(self, chat, replies):
        self.chat, self.replies, self.prompts = chat, list(replies), []

    async def generate(self, ids, params):
        self.prompts.append(list(ids))
        reply, codec = self.replies.pop(0), self.chat.codec
        stops = any(stop in (reply if isinstance(reply, str) else codec.decode(reply)) for stop in params.stop_strings)
        if isinstance(reply, str):
            reply = codec.encode(reply if stops else reply + self.chat.template.end_of_turn)
        ended_by = "length" if len(reply) > params.max_tokens else "stop_string" if stops else "stop_id"
        reply = tuple(reply[: params.max_tokens])
        return Generation(reply, tuple(-(n + 1) / 8 for n in range(len(reply))), (0,) * len(reply), ended_by)

    def session(self, max_sampled_tokens):
        return contextlib.nullcontext(self.generate)


async def no_reward(episode):
    return 0.0


def grader_for(*rewards, sandbox=None):
    return Grader(
        list(map(reward_settings, rewards)), Context(Services(sandbox and SandboxSettings.model_validate(sandbox)))
    )


def toolbox_for(*tools, sandbox=None, tool_format="auto"):
    return Toolbox(list(map(tool_settings, tools)), sandbox and SandboxSettings.model_validate(sandbox), tool_format)


def runner_for(chat, tools=(), reward=no_reward, agent="tool_loop", user=None):
    toolbox, grader = toolbox_for(*tools, tool_format=chat.format), grader_for(*listed(reward))
    return Runner(
        find_agent(AgentSettings.model_validate(agent)),
        chat,
        toolbox,
        grader,
        user and SimulatedUser(user_settings(user)),
    )


def play(
    chat, replies, *, prompt="Go.", row=None, names=None, turns=4, per_turn=500, context=4000, response=None, **parts
):
    """Returns the episode, and the context that each turn was sampled in."""
    runner, sampler = runner_for(chat, **parts), ScriptedSampler(chat, replies)
    task = Task(row or {}, "test row 1", [{"role": "user", "content": prompt}], names)

    async def main():
        async with runner.workers():
            return await runner.group(
                sampler, task, 1, EpisodeLimits(SamplingParams(per_turn), turns, context, response)
            )

    return asyncio.run(main())[0], sampler.prompts


def is_on_record(episode, contexts):
    """Each turn is trained in exactly the context that it was sampled in."""
    return [ids[: -len(turn.ids)] for ids, turn in episode.turns_in_context()] == contexts


def hermes(name, arguments="{}"):
    """A tool call as Qwen writes it."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def results(episode):
    """The content of each tool message."""
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def use(toolbox, *calls, row=None):
    """One episode's calls, one after another. Returns the episode, and each call's status and text."""

    async def main():
        async with toolbox.running(), toolbox.open(episode, toolbox.chosen(None)) as tools:
            return [(await tools.run([Request(*call)]))[0] for call in calls]

    episode = Episode(row or {})
    return episode, [(result.status, result.text) for result in asyncio.run(main())]


def graded(rewards, episodes, sandbox=None):
    """Grades the episodes as one group, and returns them."""

    async def main():
        async with grader.running():
            await asyncio.gather(*map(grader.grade_episode, episodes))
            await grader.grade_group(episodes)

    grader = grader_for(*listed(rewards), sandbox=sandbox)
    asyncio.run(main())
    return episodes
