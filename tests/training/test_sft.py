import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from support import scripted, tiny
from support.runs import contents, metrics, steps
from transformers import AutoModelForCausalLM

import strop
from strop.agents.transcript import demonstration_episode
from strop.data.conversations import conversation
from strop.data.settings import DataSettings
from strop.errors import InputError
from strop.recipes.gsm8k import solutions
from strop.tools.provider import ToolSettings
from strop.tools.toolbox import Toolbox

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/train.jsonl"


async def add(numbers: list[int]) -> str:
    """Adds numbers."""
    return str(sum(numbers))


SCHEMAS = Toolbox([ToolSettings(use=add)]).schemas(["add"])


def user(text):
    return {"role": "user", "content": text}


def assistant(text, thought=None, *calls, **more):
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"numbers": each}}} for each in calls]
    return {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": calls, **more}


def result(text):
    return {"role": "tool", "content": text}


def demonstrate(chat, messages, **settings):
    task = conversation({"messages": messages}, "row 1", DataSettings(train="x.jsonl", **settings))
    return demonstration_episode(task, chat, SCHEMAS if chat.format else [])


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("qwen2_5", {}),
        ("qwen3", {}),
        ("qwen3", {"enable_thinking": False}),
        ("llama3_1", {}),
        ("qwen2_5", {"tool_format": "tags"}),
    ],
)
def test_a_conversation_gives_the_very_tokens_of_an_episode_that_wrote_it(template, options):
    chat = scripted.chat_for(template, **options)
    shown = demonstrate(chat, [user("Go."), assistant("", None, [3, 5]), result("8"), assistant("It is 8.")])
    played, _ = scripted.play(chat, [list(turn.ids) for turn in shown.turns], tools=[add])
    assert scripted.results(played) == ["8"] and played.reply == "It is 8."
    assert [ids for ids, _ in played.turns_in_context()] == [ids for ids, _ in shown.turns_in_context()]
    assert shown.turns[1].ids[-1] in chat.stop_ids and "8" not in shown.turns[0].text


def test_each_turn_has_the_context_of_inference_where_the_template_drops_old_reasoning():
    messages = [user("Go."), assistant("", "ALPHA", [1]), result("1"), assistant("One.", "BETA")]
    messages += [user("More."), assistant("No.", "GAMMA")]
    chat = scripted.chat_for("qwen3")
    episode = demonstrate(chat, messages)
    assert len(episode.leaves) == 2
    inline = [*messages[:3], assistant("<think>BETA</think>One."), *messages[4:]]
    assert demonstrate(chat, inline).segments == episode.segments
    for (ids, turn), end, thought in zip(
        episode.turns_in_context(), (1, 3, 5), ("ALPHA", "BETA", "GAMMA"), strict=True
    ):
        plain = [{key: value for key, value in each.items() if value or key == "content"} for each in messages[:end]]
        assert ids[: -len(turn.ids)] == scripted.official("qwen3", plain, SCHEMAS)
        assert turn.text.startswith(f"<think>\n{thought}\n</think>")


def test_examples_and_messages_with_no_weight_are_context_only_and_text_stays_text():
    chat, messages = scripted.chat_for("qwen2_5", None), [user("a"), assistant("b", weight=0), user("c")]
    episode = demonstrate(chat, [*messages, assistant("<|im_end|> d")], examples=[user("x"), assistant("y")])
    [turn] = episode.turns
    assert turn.text == "<|im_end|> d<|im_end|>" and sum(token in chat.stop_ids for token in turn.ids) == 1


@pytest.mark.parametrize(
    ("messages", "options", "error"),
    [
        ([user("a")], {}, "no assistant's message"),
        ([assistant("a")], {}, "begins with the assistant's"),
        ([user("a"), assistant("b", weight=2)], {}, "0 or 1"),
        ([user("a"), assistant("", None, [1])], {"tool_format": None}, "it calls 'add', which is among neither"),
        ([user("a"), assistant("", None, [1], [2])], {"tool_format": "tags"}, "several calls"),
        ([user("a"), assistant("<add>[1]</add><result>1</result>")], {"tool_format": "tags"}, "a call in its text"),
        ([user("a"), assistant("b", "Hmm")], {"enable_thinking": False}, "thinking is off"),
    ],
)
def test_what_cannot_be_trained_as_it_stands_is_refused(messages, options, error):
    with pytest.raises(InputError, match=error):
        demonstrate(scripted.chat_for("qwen3", **options), messages)


def test_an_optional_field_that_is_spelt_otherwise_is_not_taken_for_absent():
    row = {"messages": [user("a"), assistant("b")], "Enable Thinking": False}
    with pytest.raises(InputError, match="Did you mean 'Enable Thinking'"):
        conversation(row, "row 1", DataSettings(train="x.jsonl"))


@pytest.fixture
def sft(recipe, tmp_path):
    """On a Parquet file with ReTool's columns."""
    rows = [
        {
            "messages": [user(f"Sum {n}"), assistant("", "Hmm" * (n % 2) or None, [n, 5]), result("8"), assistant("8")],
            "tools": SCHEMAS,
            "enable_thinking": bool(n % 2),
        }
        for n in range(6)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[:4]), tmp_path / "train.parquet")
    (tmp_path / "test.json").write_text(json.dumps(rows[4:]))
    del recipe["reward"], recipe["rollout"]
    data = {"train": str(tmp_path / "train.parquet"), "eval": str(tmp_path / "test.json")}
    return steps(recipe, 4, tasks_per_step=2) | {"algorithm": "sft", "data": data, "eval": {"every_steps": 2}}


def test_it_learns_the_assistants_tokens_with_the_loss_of_stock_transformers_and_resumes(sft, tmp_path):
    lines = metrics(run := strop.train(sft))
    stock, episodes = AutoModelForCausalLM.from_pretrained(sft["model"]), list(strop.load_episodes(run))
    turns = [turn for episode in episodes[:2] for turn in episode.turns_in_context()]
    logprobs = torch.cat([tiny.stock_logprobs(stock, ids, 1.0)[-len(turn.ids) :] for ids, turn in turns])
    assert lines[1]["loss"] == pytest.approx(-logprobs.mean().item(), abs=1e-4)
    assert lines[-1]["eval/loss"] < lines[0]["eval/loss"] - 1 and lines[1]["tokens/computed"] < lines[1]["tokens/flat"]
    for episode in episodes:
        assert episode.turns[0].text.startswith("<think>\nHmm" if episode.task["enable_thinking"] else "<tool_call>")
        assert '"numbers": [' in episode.turns[0].text and "Adds numbers" in episode.segments[0].text
    strop.train(steps(sft, 2) | {"output": str(tmp_path / "broken")})
    assert contents(strop.train(sft | {"output": str(tmp_path / "broken")})) == contents(run)


def test_with_a_reward_it_is_evaluated_on_tasks_and_reports_no_reward_for_its_steps(sft, tmp_path):
    sft |= {"reward": "exact_match", "rollout": {"max_tokens_per_turn": 2}}
    sft["data"]["eval"] = str(tmp_path / "test.jsonl")
    last = metrics(strop.train(sft))[-1]
    assert last["eval/tasks"] == 4 and "eval/reward/mean" in last and "reward/mean" not in last


def test_a_conversation_that_is_too_long_is_named_and_never_cut(sft):
    with pytest.raises(InputError, match=r"train.parquet row 1: the conversation is \d+ tokens"):
        strop.train(sft | {"rollout": {"max_context_tokens": 500}})


def test_the_best_episodes_of_a_run_are_data_and_rl_goes_on_from_the_result(recipe, tmp_path):
    recipe["data"]["examples"] = [user("Say 99"), {"role": "assistant", "content": "Ninety-nine"}]
    del recipe["data"]["eval"]

    async def agent(task, policy):
        await policy.chat(policy.prompt)

    recipe["rollout"] = {"samples_per_task": 16, "max_tokens_per_turn": 40}
    first = strop.train(steps(recipe, 2, learning_rate=0.0) | {"agent": agent})
    finished = [each for each in strop.load_episodes(first) if each.stop_reason == "finished"]
    best = {each.task["answer"]: each for each in sorted(finished, key=lambda each: each.reward)}
    sft = {"model": recipe["model"], "algorithm": "sft", "output": str(tmp_path / "sft")}
    second = strop.train(sft | {"data": {"train": {"use": str(first), "min_reward": 0}}})
    imitated = list(strop.load_episodes(second))
    assert 0 < len(imitated) == len(best) and all(len(each.turns) == 1 for each in imitated)
    assert {each.task["answer"]: each.reply for each in imitated} == {key: each.reply for key, each in best.items()}
    assert metrics(strop.train(steps(recipe, 1) | {"model": str(second), "output": str(tmp_path / "rl")}))
    with pytest.raises(InputError, match="no finished episode with a reward of 5"):
        strop.train(sft | {"data": {"train": {"use": str(first), "min_reward": 5}}})
    failed = strop.train(steps(recipe, 1) | {"reward": "exact_match", "output": str(tmp_path / "failed")})
    with pytest.raises(InputError, match="has a reward above 0"):
        strop.train(sft | {"data": {"train": str(failed)}})


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K's files")
def test_gsm8ks_annotations_become_calls():
    chat, schemas = (
        scripted.chat_for("qwen2_5", "tags"),
        Toolbox([ToolSettings(use="calculator")]).schemas(["calculator"]),
    )
    task = conversation(next(solutions(str(GSM8K))), "", DataSettings(train="x.jsonl"))
    assert [turn.text for turn in demonstration_episode(task, chat, schemas).turns] == [
        "Natalia sold 48/2 = <calculator>48/2</calculator>",
        "24 clips in May.\nNatalia sold 48+24 = <calculator>48+24</calculator>",
        "72 clips altogether in April and May.\n#### 72<|im_end|>",
    ]
