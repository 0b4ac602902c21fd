"""Real SDKs against the real gateway. The sampler follows a script, unless a test has a model."""

import asyncio
import contextlib
import json
import socket
from types import SimpleNamespace

import aiohttp
import anthropic
import openai
import pytest
from support import clients
from support.clients import TOOLS, client_of
from support.runs import metrics
from support.scripted import ScriptedSampler, chat_for, hermes, is_on_record, play, results, runner_for

import strop
from strop.agents.episode_limits import EpisodeLimits
from strop.data.tasks import Task
from strop.errors import Outage, RunError
from strop.sampling.embedded.sampler import EmbeddedSampler
from strop.sampling.sampler import SamplingParams

HELLO = [{"role": "user", "content": "Hello"}]
TASK = Task({}, "row", HELLO, None)
OSLO = hermes("lookup", '{ "year":2020,"city":"Troms\\u00f8" }')  # as no client would write it again


@pytest.fixture
def chat():
    return chat_for("qwen2_5")


def spelt(chat, text):
    """A token for each character, which encoding the text again would not give."""
    return [id for letter in text for id in chat.codec.encode(letter)] + chat.codec.encode(chat.template.end_of_turn)


def talk(chat, replies, act, agent=None, **limits):
    """`act` is given an OpenAI client and the policy. Returns the episode, the contexts, and what it returned."""

    async def own(task, policy):
        async with client_of(policy) as client:
            returned.append(await act(client, policy))

    returned = []
    return *play(chat, replies, agent={"use": own, **(agent or {})}, **limits), returned[0] if returned else None


async def say(client, messages=HELLO, **options):
    return (await client.chat.completions.create(model="gpt", messages=messages, **options)).choices[0]


async def post(policy, route, key=None, **request):
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key or policy.api_key}"}) as http:
        response = await http.post(f"{policy.base_url}/{route}", **request)
        return response.status, await response.json()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", clients.ALL)
def test_an_sdks_tool_loop_is_one_branch_of_the_samplers_own_ids(client, stream):
    chat = chat_for("qwen3")
    two = "Both.\n" + hermes("lookup", '{"city": "Rome", "year": 1}') + hermes("lookup", '{"city": "Ur", "year": 2}')
    replies = [spelt(chat, text) for text in (f"<think>\nHm.\n</think>\n\n{OSLO}", two, "<think>So.</think>Done.")]
    episode, contexts, answer = talk(chat, replies, lambda _, policy: client(policy, stream))
    assert (answer, episode.reply, episode.stop_reason) == ("Done.", "Done.", "finished")
    assert [list(turn.ids) for turn in episode.turns] == replies and is_on_record(episode, contexts)
    assert len(episode.leaves) == 1 and results(episode) == ["62020", "41", "22"]
    assert [(call.tool, call.status) for call in episode.calls] == [("lookup", "ok")] * 3


@pytest.mark.parametrize(
    ("template", "tool_format", "call"),
    [
        ("smollm2", "tags", '<lookup>{"year":1,  "city":"Ur"}</lookup>'),
        ("llama3_1", "auto", '{"name": "lookup", "parameters": {"year":1,  "city":"Ur"}}'),
        (
            "qwen3_coder",
            "auto",
            "<tool_call><function=lookup><parameter=city>Ur</parameter><parameter=year>1</parameter></function></tool_call>",
        ),
    ],
)
def test_every_call_format_goes_through(template, tool_format, call):
    chat = chat_for(template, tool_format)
    episode, contexts, _ = talk(chat, [call, "Done."], lambda _, policy: clients.agents_sdk(policy, False))
    assert (len(episode.leaves), results(episode)) == (1, ["21"]) and call in chat.codec.decode(contexts[1])


def test_a_retry_a_summary_an_edit_and_other_tools_fork(chat):
    async def act(client, policy):
        first, _ = await say(client), await say(client)
        more = {"role": "user", "content": "More"}
        await say(client, [*HELLO, first.message, more])
        await say(client, [*HELLO, {"role": "assistant", "content": "Edited."}, more])
        await say(client, [*HELLO, first.message, more], tools=TOOLS)
        await asyncio.gather(*(say(client, [{"role": "user", "content": f"Part {n}"}]) for n in range(2)))

    episode, contexts, _ = talk(chat, [spelt(chat, f"Reply {n}.") for n in range(7)], act, turns=9)
    assert is_on_record(episode, contexts) and len(episode.leaves) == 6
    assert contexts[2][: len(contexts[0]) + 9] == contexts[0] + spelt(chat, "Reply 0.")
    assert "Edited." in chat.codec.decode(contexts[3]) and "lookup" in chat.codec.decode(contexts[4])


def test_turns_that_differ_only_in_reasoning_each_go_on_from_their_own():
    async def act(client, policy):
        for message in [(await say(client, tools=TOOLS)).message for _ in range(2)]:
            sent = message.model_dump(exclude={"reasoning_content"})
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "1"}
            await say(client, [*HELLO, sent, result], tools=TOOLS)

    chat = chat_for("qwen3")
    _, contexts, _ = talk(chat, [f"<think>PLAN-A</think>{OSLO}", f"<think>PLAN-B</think>{OSLO}", "A.", "B."], act)
    assert ["PLAN-A" in chat.codec.decode(ids) for ids in contexts[2:]] == [True, False]


def test_reasoning_that_a_client_leaves_out_is_kept_and_reasoning_that_it_edits_forks():
    async def act(client, policy):
        sent = (await say(client)).message.model_dump()
        for thought in (None, "EDITED"):
            await say(client, [*HELLO, sent | {"reasoning_content": thought}, *HELLO])

    chat = chat_for("qwen2_5")
    _, contexts, _ = talk(chat, ["<think>ORIGINAL</think>Hi.", "A.", "B."], act)
    left_out, edited = map(chat.codec.decode, contexts[1:])
    assert "ORIGINAL" in left_out and "EDITED" in edited and "ORIGINAL" not in edited


def test_a_history_may_end_with_the_assistant_or_come_from_another_episode(chat):
    async def act(client, policy):
        first = await say(
            client, [*HELLO, old, {"role": "tool", "tool_call_id": "call_0_0", "content": ""}], tools=TOOLS
        )
        await say(client, [*HELLO, (await say(client)).message])
        return first.message.tool_calls[0].id

    old = {"role": "assistant", "tool_calls": [{"id": "call_0_0", "function": {"name": "lookup", "arguments": ""}}]}
    episode, contexts, new_id = talk(chat, [OSLO, spelt(chat, "One."), "Two."], act)
    assert new_id != "call_0_0" and len(episode.leaves) == 2 and [call.status for call in episode.calls] == ["ok"]
    assert chat.codec.decode(contexts[2]).endswith("One.<|im_end|>\n<|im_start|>assistant\n")


def test_a_fan_out_past_the_limit_keeps_the_turns_that_were_allowed(chat, monkeypatch):
    async def slowly(self, *arguments):
        await asyncio.sleep(0.3)
        return await generate(self, *arguments)

    generate = ScriptedSampler.generate
    monkeypatch.setattr(ScriptedSampler, "generate", slowly)
    episode, *_ = talk(chat, ["Hi."] * 4, lambda client, _: asyncio.gather(*(say(client) for _ in range(5))))
    assert (len(episode.turns), episode.stop_reason, episode.messages[-1]["content"]) == (4, "max_turns", "Hi.")


def test_an_agent_cannot_retry_a_full_context_for_ever(chat):
    async def act(client, policy):
        while True:
            await post(policy, "responses", json={"input": "word " * 200})

    assert talk(chat, [], act, context=100)[0].stop_reason == "max_context"


def test_limits_stops_and_tool_choices_of_a_request_are_honoured(chat):
    async def act(client, policy):
        return [
            await say(client, max_completion_tokens=2),
            await say(client, stop="STOP", temperature=1, n=1, user="me", reasoning_effort="low"),
            await say(client, tools=TOOLS, tool_choice="none"),
            await say(client, tools=TOOLS, parallel_tool_calls=False),
        ]

    *_, (cut, stopped, silent, single) = talk(chat, ["One two three", "Go on STOP", OSLO, OSLO], act)
    assert (cut.message.content, cut.finish_reason, stopped.message.content) == ("One two", "length", "Go on ")
    assert (silent.message.tool_calls, silent.message.content) == (None, OSLO)
    assert len(single.message.tool_calls) == 1


@pytest.mark.parametrize(
    ("route", "request_", "words"),
    [
        ("chat/completions", {"n": 2}, "`n`"),
        ("chat/completions", {"temperature": 0.2}, "samples this episode with 1"),
        ("chat/completions", {"top_p": 0.5, "stream": True}, "top_p"),
        ("chat/completions", {"seed": 1}, "seed"),
        ("chat/completions", {"logit_bias": {"1": 5}}, "logit_bias"),
        ("chat/completions", {"response_format": {"type": "json_object"}}, "response_format"),
        ("chat/completions", {"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ("chat/completions", {"tools": TOOLS * 2}, "same name"),
        ("chat/completions", {"tools": [{"type": "function", "function": {"name": "a b"}}]}, "name"),
        ("chat/completions", {"never_heard_of": 1}, "never_heard_of"),
        ("chat/completions", {"max_tokens": 0}, "greater than 0"),
        ("chat/completions", {"messages": []}, "no message"),
        ("chat/completions", {"messages": "Hello"}, "messages"),
        ("chat/completions", {"messages": HELLO * 10_001}, "at most 10000"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "only text"),
        ("chat/completions", {"messages": [{"role": "tool", "tool_call_id": "x", "content": ""}]}, "No call"),
        ("responses", {"previous_response_id": "resp_other"}, "no such response"),
        ("responses", {"tools": [{"type": "file_search"}]}, "tools.0"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "format"),
        ("responses", {"background": True}, "background"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "input.0"),
        ("messages", {"tool_choice": {"type": "any"}}, "tool_choice"),
        ("messages", {"top_k": 5}, "top_k"),
        ("messages", {"messages": [*HELLO, {"role": "assistant", "content": "Pre"}]}, "must end with"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_in_the_apis_shape_and_records_nothing(chat, route, request_, words):
    async def act(client, policy):
        refusal = await post(policy, route, json={"input" if route == "responses" else "messages": HELLO} | request_)
        await say(client)
        return refusal

    episode, _, (status, body) = talk(chat, ["Hi."], act, turns=1)
    assert (status, body["error"]["type"], len(episode.turns)) == (400, "invalid_request_error", 1)
    assert words in episode.notes["agent_error"]
    assert words in body["error"]["message"] and body.get("type") == ("error" if route == "messages" else None)


def test_a_refusal_names_its_cure_and_the_cure_works(chat):
    with pytest.raises(RunError, match=r"(?s)BadRequestError.*agent.ignore: \[temperature\]"):
        talk(chat, [], lambda client, _: say(client, temperature=0))
    assert (
        talk(chat, ["Hi."], lambda client, _: say(client, temperature=0), {"ignore": "temperature"})[0].reply == "Hi."
    )


def test_malformed_and_oversized_bodies_get_a_4xx(chat):
    async def chunks():
        for _ in range(17):
            yield b" " * 2**20

    async def act(client, policy):
        huge = json.dumps({"messages": [{"role": "user", "content": "word " * 2_000_000}]})
        surrogate = '{"messages": [{"role": "user", "content": "\\ud800"}]}'
        bodies = ["{", "[]", b"\xff", "[" * 10_000, surrogate, '{"temperature": NaN}', huge, chunks()]
        answers = [await post(policy, "chat/completions", data=body) for body in bodies]
        answers.append(await post(policy, "embeddings", data="{}"))
        await say(client)
        return answers

    episode, _, answers = talk(chat, ["Hi."], act, turns=1)
    assert [status for status, _ in answers] == [400] * 7 + [413, 404] and episode.stop_reason == "finished"
    assert answers[6][1]["error"]["code"] == "context_length_exceeded"


def test_a_key_opens_its_own_episode_and_only_while_that_lasts(chat):
    async def agent(task, policy):
        policies.append(policy)
        await both_are_open.wait()
        other = next(each for each in policies if each is not policy)
        with pytest.raises(anthropic.AuthenticationError):
            await clients.messages(SimpleNamespace(**vars(other) | {"api_key": policy.api_key}), False)
        await both_are_open.wait()
        await post(policy, "responses", json={"input": "Hello"})

    async def main():
        async with runner.workers():
            episodes = await runner.group(
                ScriptedSampler(chat, ["A.", "B."]), TASK, 2, EpisodeLimits(SamplingParams(9), 4, 999)
            )
            return episodes, await post(policies[0], "responses", json={"input": "Hello"})

    policies, both_are_open, runner = [], asyncio.Barrier(2), runner_for(chat, agent=agent)
    episodes, (status, _) = asyncio.run(main())
    assert [len(each.turns) for each in episodes] == [1, 1] and status == 401


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_turn(chat, stream):
    class Stalling(ScriptedSampler):
        async def generate(self, ids, params):
            if started.is_set():
                return await super().generate(ids, params)
            started.set()
            try:
                await asyncio.Future()
            finally:
                freed.set()

    async def agent(task, policy):
        request = asyncio.create_task(post(policy, "chat/completions", json={"messages": HELLO, "stream": stream}))
        await started.wait()
        request.cancel()
        await asyncio.wait_for(freed.wait(), 30)
        await post(policy, "chat/completions", json={"messages": HELLO})

    async def main():
        async with runner.workers():
            return await runner.group(Stalling(chat, ["Hi."]), TASK, 1, EpisodeLimits(SamplingParams(9), 1, 999))

    started, freed, runner = asyncio.Event(), asyncio.Event(), runner_for(chat, agent=agent)
    [episode] = asyncio.run(main())
    assert (episode.reply, len(episode.turns), episode.stop_reason) == ("Hi.", 1, "finished")


@pytest.mark.parametrize("in_process", [True, False])
def test_a_limit_ends_even_an_agent_that_retries_for_ever(chat, in_process):
    async def stubborn(task, policy):
        while True:
            with contextlib.suppress(openai.BadRequestError):
                await clients.chat_completions(policy, False)

    agent = stubborn if in_process else lambda *arguments: asyncio.run(stubborn(*arguments))
    episode, _ = play(chat, [OSLO] * 2, agent=agent, turns=2)
    assert (episode.stop_reason, len(episode.calls), episode.notes) == ("max_turns", 2, {})


@pytest.mark.parametrize(
    ("reply", "stop_reason", "statuses", "has_failed"),
    [
        ("and on " * 99, "max_tokens", [], True),
        (hermes("no_such_tool"), "finished", ["malformed"], True),
        (hermes("lookup", '{"city": 5}'), "finished", ["malformed"], False),
        ("<tool_call>{</tool_call>", "finished", ["malformed"], False),
    ],
)
def test_the_policys_mistake_is_graded_even_if_the_sdk_raises_over_it(chat, reply, stop_reason, statuses, has_failed):
    episode, _, answer = talk(chat, [reply], lambda _, policy: clients.agents_sdk(policy, False), per_turn=60)
    assert (episode.stop_reason, episode.reward, "agent_error" in episode.notes) == (stop_reason, 0, has_failed)
    assert [call.status for call in episode.calls] == statuses and answer == (None if has_failed else reply)


@pytest.mark.parametrize("client", [clients.agents_sdk, clients.langgraph])
def test_a_call_that_an_sdk_reports_as_failed_is_not_a_success(chat, client):
    wrong = hermes("lookup", '{"city": "", "year": 1}')
    episode, *_ = talk(chat, [wrong, OSLO, "Done."], lambda _, policy: client(policy, False))
    assert [call.status for call in episode.calls] == ["error", "ok"]


def test_an_agents_own_failure_stops_the_run_unless_it_is_to_be_graded(chat):
    async def act(client, policy):
        return json.loads((await say(client)).message.content)

    with pytest.raises(RunError, match=r"(?s)JSONDecodeError.*on_error: grade"):
        talk(chat, ["Prose."], act)
    assert "JSONDecodeError" in talk(chat, ["Prose."], act, {"on_error": "grade"})[0].notes["agent_error"]


@pytest.mark.parametrize("failure", [Outage("down"), RunError("diverged")])
def test_a_failure_of_the_sampler_counts_even_if_the_agent_hides_it(chat, monkeypatch, failure):
    async def fail(*_):
        raise failure

    monkeypatch.setattr(ScriptedSampler, "generate", fail)
    try:
        episode, *_ = talk(chat, [], lambda _, policy: post(policy, "responses", json={"input": "Hello"}))
    except RunError as error:
        assert error is failure
    else:
        assert isinstance(failure, Outage) and (episode.reward, episode.notes["outage"]) == (None, "down")


def test_an_sdk_can_use_the_recipes_tools_and_their_calls_count_once(chat):
    async def act(client, policy):
        message = (await say(client, tools=policy.tools)).message.model_dump()
        await say(client, [*HELLO, message, *await policy.run_tools(message)], tools=policy.tools)

    episode, *_ = talk(chat, [hermes("calculator", '{"expression": "6*7"}'), "42"], act, tools=["calculator"])
    assert (results(episode), len(episode.calls), len(episode.leaves)) == (["42"], 1, 1)


def test_a_synchronous_client_in_an_async_agent_is_named(chat, monkeypatch, caplog):
    async def agent(task, policy):
        with socket.create_connection(("127.0.0.1", int(policy.base_url.split(":")[2].split("/")[0])), 1) as waiting:
            waiting.recv(1)

    monkeypatch.setattr("strop.agents.function._BLOCKED_S", 0.2)
    with pytest.raises(RunError, match="timed out"):
        play(chat, [], agent=agent)
    assert "needs an async client" in caplog.text


def test_a_model_trains_on_exactly_what_it_sampled_for_an_sdk(recipe, monkeypatch):
    async def agent(task, policy):
        async with client_of(policy, anthropic.AsyncAnthropic) as client:
            messages = list(policy.prompt)
            for _ in range(2):
                reply = await client.messages.create(model="claude", max_tokens=6, messages=messages)
                messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "Again."}]

    async def watched(self, ids, params, reservation=None):
        sampled.append([*ids, *(turn := await generate(self, ids, params, reservation)).ids])
        return turn

    sampled, generate = [], EmbeddedSampler.generate
    monkeypatch.setattr(EmbeddedSampler, "generate", watched)
    recipe["data"].pop("eval")
    run = strop.train(recipe | {"agent": agent, "train": {"steps": 1, "tasks_per_step": 2}})
    episodes = list(strop.load_episodes(run))
    assert sorted(ids for each in episodes for ids, _ in each.turns_in_context()) == sorted(sampled)
    assert len(sampled) == 16 and all(len(each.leaves) == 1 for each in episodes)
    assert metrics(run)[0]["logprob_gap/max"] < 1e-4


@pytest.mark.parametrize(
    ("template", "tool_format", "choice", "rest"),
    [
        ("qwen2_5", "auto", "required", 'lookup", "arguments": {"city": "Ur", "year": 1}}\n</tool_call>'),
        ("qwen2_5", "tags", "required", '{"city": "Ur", "year": 1}</lookup>'),
        (
            "qwen3_5_think",
            "auto",
            {"type": "function", "function": {"name": "lookup"}},
            ">\n<parameter=city>\nUr\n</parameter>\n<parameter=year>\n1\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_a_forced_call_is_begun_in_the_context_and_not_trained_on(template, tool_format, choice, rest):
    async def act(client, policy):
        message = (await say(client, tools=TOOLS, tool_choice=choice)).message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "2"}
        await say(client, [*HELLO, message, result], tools=TOOLS)
        return message.tool_calls[0].function

    episode, contexts, called = talk(chat_for(template, tool_format), [rest, "</think>Done."], act)
    assert (called.name, json.loads(called.arguments)) == ("lookup", {"city": "Ur", "year": 1})
    assert episode.turns[0].text.startswith(rest) and len(episode.leaves) == 1 and is_on_record(episode, contexts)


def test_options_that_clients_of_vllm_and_openai_send():
    async def act(client, policy):
        for arguments in ({"enable_thinking": False}, {"unused": 1}):
            await say(client, extra_body={"top_k": -1, "chat_template_kwargs": arguments})
        await client.responses.create(model="gpt", input="Hello", truncation="auto")
        return await post(policy, "messages/count_tokens", json={"messages": HELLO})

    chat = chat_for("qwen3")
    episode, contexts, counted = talk(chat, ["A", "B", "C"], act)
    assert ["</think>" in chat.codec.decode(ids) for ids in contexts] == [True, False, False]
    assert counted == (200, {"input_tokens": len(contexts[1])}) and is_on_record(episode, contexts)


def test_claude_codes_billing_line_and_deferred_tools(chat):
    async def act(client, policy):
        tools = [{"name": "search", "input_schema": {}}, {"name": "hidden", "input_schema": {}, "defer_loading": True}]
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]}
        found = {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": [{"type": "tool_reference", "tool_name": "hidden"}],
        }
        for number, messages in enumerate([HELLO, HELLO, [*HELLO, call, {"role": "user", "content": [found]}]]):
            system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={number};", "Be.")]
            body = {"messages": messages, "system": system, "tools": tools, "context_management": {"edits": []}}
            assert (await post(policy, "messages", json=body))[0] == 200

    _, contexts, _ = talk(chat, ["A", "B", "C"], act)
    assert contexts[0] == contexts[1]
    assert ['"name": "hidden"' in chat.codec.decode(ids) for ids in contexts] == [False, False, True]


def test_codexs_namespaces_and_custom_tools(chat, caplog):
    async def act(client, policy):
        inner = [{"type": "function", "name": "wait"}, {"type": "custom", "name": "patch"}]
        tools = [{"type": "namespace", "name": "jobs", "tools": inner}, {"type": "web_search"}]
        first = await client.responses.create(model="gpt", input="Hello", tools=tools)
        calls = [item.model_dump(exclude_none=True) for item in first.output]
        outputs = [{"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "ok"} for call in calls]
        await client.responses.create(model="gpt", input=[*HELLO, *calls, *outputs], tools=tools)
        return [(call["type"], call["namespace"], call["name"], call.get("input")) for call in calls]

    episode, _, calls = talk(chat, [hermes("jobs__wait") + hermes("jobs__patch", '{"input": "+a"}'), "Done."], act)
    assert calls == [("function_call", "jobs", "wait", None), ("custom_tool_call", "jobs", "patch", "+a")]
    assert len(episode.leaves) == 1 and results(episode) == ["ok", "ok"] and "web_search" in caplog.text
