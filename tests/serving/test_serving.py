"""`strop serve`, with a tiny model that has learnt to call a tool."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import yaml
from support.scripted import ScriptedSampler, chat_for
from support.servers import ask, started

import strop
from strop.episodes.episode import Episode
from strop.evaluation.evaluate import evaluate_all
from strop.runs.folder import RunFolder
from strop.sampling.sampler import Generation, SamplingParams
from strop.serving.live import Live

TOOLS = """
import strop

class Shop:
    def __init__(self, task):
        self.mark = task.get("mark", "")

    async def f(self, x: str) -> str:
        if self.mark == "down":
            raise strop.Outage("no database")
        return x + self.mark
"""


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def served(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "tools.py").write_text(TOOLS)
    call = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": "7"}}}]}]
    rest = [{"role": "tool", "content": "7"}, {"role": "assistant", "content": "It is 7"}]
    rows = {
        "train": [{"messages": user(f"Say {n}") + call + rest} for n in range(8)],
        "eval": [{"prompt": f"Say {'1' * n}", "answer": "7", "mark": "!" * n} for n in range(1, 7)],
    }
    for name, own in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    recipe = {
        "model": model_folder(),
        "algorithm": "sft",
        "data": {"train": "train.jsonl", "eval": "eval.jsonl", "system_prompt": "Be brief."},
        "tools": "tools.py:Shop",
        "tool_format": "tags",
        "reward": "token_f1",
        "chat": {"template_args": {"enable_thinking": False}},
        "rollout": {"max_tokens_per_turn": 14, "max_turns": 3},
        "train": {"steps": 50, "tasks_per_step": 2, "learning_rate": 0.01, "checkpoint_every_steps": 99},
        "eval": {"temperature": 0},
        "output": "run",
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    run = strop.train(folder / "recipe.yaml")
    with started("serve", run, "eval.temperature=1", "--port", 0, STROP_TOKEN="secret") as server:
        server.run, server.client = run, openai.OpenAI(base_url=server.url, api_key="secret", max_retries=0)
        yield server
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0


def complete(served, prompt="Say 1", task=None, **options):
    create = served.client.chat.completions.create
    return create(model="any", messages=user(prompt), extra_body={"task": task}, **{"temperature": 0} | options)


def test_at_temperature_0_it_gives_the_episodes_of_eval(served, tmp_path):
    evaluate_all([(strop.Recipe.load(served.run), RunFolder(served.run), None)], tmp_path / "eval")
    episodes = list(strop.load_episodes(tmp_path / "eval", split="eval"))
    assert len(episodes) == 6 and any(episode.calls for episode in episodes) and "step-000050" in served.said
    for episode in episodes:
        asked = episode.task["prompt"], {"mark": episode.task["mark"]}
        whole, chunks = complete(served, *asked), list(complete(served, *asked, stream=True))
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert whole.choices[0].message.content == streamed == episode.reply
        assert whole.episode["messages"] == chunks[-1].episode["messages"] == episode.messages
        assert (whole.episode["stop_reason"], whole.usage.completion_tokens) == (
            episode.stop_reason,
            episode.sampled_tokens,
        )


def test_a_stream_shows_the_work_as_it_is_done(served):
    chunks = complete(served, task={"mark": "é"}, stream=True)
    work = [text for chunk in chunks if (text := getattr(chunk.choices[0].delta, "reasoning_content", None))]
    assert len(work) > 3 and "".join(work).startswith("<f>7</f>\n[f] 7é\n")


def test_requests_differ_unless_they_have_a_seed(served):
    def replies(**options):
        return {complete(served, temperature=5, **options).choices[0].message.content for _ in range(3)}

    assert (len(replies()), len(replies(seed=1))) == (3, 1)


def test_the_other_apis_and_the_models_name(served):
    expected = complete(served).choices[0].message.content
    assert served.client.responses.create(model="any", input="Say 1", temperature=0).output_text == expected
    client = anthropic.Anthropic(base_url=served.url, api_key="secret")
    reply = client.messages.create(model="any", max_tokens=99, messages=user("Say 1"), extra_body={"temperature": 0})
    assert (reply.content[0].text, [model.id for model in served.client.models.list()]) == (expected, ["run"])


def test_bad_requests_and_outages_get_their_status_and_the_server_goes_on(served):
    mistakes = {
        "has its own": {"tools": [{"type": "function", "function": {"name": "mine"}}]},
        "no tool 'g'": {"task": {"tools": ["g"]}},
        "too long": {"prompt": "word " * 3000},
    }
    for words, options in mistakes.items():
        with pytest.raises(openai.BadRequestError, match=words):
            complete(served, **options)
    with pytest.raises(openai.InternalServerError, match=r"503.*no database"):
        complete(served, task={"mark": "down"})
    with pytest.raises(openai.APIError, match="no database"):
        list(complete(served, task={"mark": "down"}, stream=True))
    with complete(served, stream=True) as abandoned:
        next(abandoned)
    assert ask(f"{served.url}/models")[0] == 401
    assert complete(served, max_tokens=2).choices[0].finish_reason == "length"


def test_without_tools_the_answer_itself_streams_in_whole_characters_and_apart_from_reasoning():
    chat = chat_for("qwen3", None)
    ids = [id for letter in "<think>a < b</think>\n\nOui, 🦊 ça va" for id in chat.codec.encode(letter)]

    class FixedTextSampler(ScriptedSampler):
        async def generate(self, context, params):
            piece = tuple(ids[len(context) - 1 :][: params.max_tokens])
            return Generation(piece, (0.0,) * len(piece), (0,) * len(piece), "length")

    async def show(field, text):
        shown[field].append(text)

    shown = {"reasoning_content": [], "content": []}
    with Live(FixedTextSampler(chat, []), Episode({}), chat, show, is_plain=True).session(99) as generate:
        turn = asyncio.run(generate([0], SamplingParams(len(ids), stop_strings=("🦊 ça",))))
    assert ("".join(shown["reasoning_content"]), "".join(shown["content"])) == ("a < b", "Oui, 🦊 ça")
    assert len(shown["content"]) > 1 and (turn.ended_by, list(turn.ids)) == ("stop_string", ids[:-3])


def test_a_stop_string_cuts_the_answer_and_not_the_calls(served):
    response = complete(served, stop=[" 7", "<f>"])
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == ("It is", "stop")
    assert [call["status"] for call in response.episode["calls"]] == ["ok"]


def test_extreme_sampling_options_are_greedy_and_fail_no_other_request(served):
    options = [{"temperature": 1e-45}, {"temperature": 1, "top_p": 1e-300}, *[{}] * 6]
    with ThreadPoolExecutor(8) as threads:
        responses = list(threads.map(lambda chosen: complete(served, **chosen), options))
    assert {response.choices[0].message.content for response in responses} == {"It is 7"}
