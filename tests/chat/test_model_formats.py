"""The call formats of GLM, gpt-oss, DeepSeek and Mistral on their real templates, and Kimi's on a simulated one."""

import functools

import pytest
from support import families, tiny
from support.scripted import is_on_record, play, results, toolbox_for

from strop.agents.transcript import demonstration_episode
from strop.chat.chat import Chat
from strop.chat.settings import ChatSettings
from strop.data.conversations import conversation
from strop.data.settings import DataSettings


async def lookup(city: str, year: int) -> str:
    """Look up a city."""
    return f"{city} in {year + 1}"


def deepseek(text):
    return text.replace("<|", "<\uff5c").replace("|>", "\uff5c>").replace("_", "\u2581")


def simulated(call, result):
    """trl has no such template. Like the real one, this shows ids, and not always a name."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}<|im_middle|>"
        f"{{% if m.role == 'tool' %}}{result}{{% endif %}}{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant<|im_middle|>{% endif %}"
    )


ARGUMENTS = '{"city": "Oslo", "year": 1}'
KIMI = "<|tool_call_begin|>%s<|tool_call_argument_begin|>%s<|tool_call_end|>"
KIMI = f"<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>"
SOURCES = {
    "kimi": simulated(
        KIMI % ("{{ c.id }}", "{{ c.function.arguments | tojson }}"), "## Return of {{ m.tool_call_id }}\n"
    ),
    "older_mistral": simulated(
        "{% if c.id | length != 9 %}{{ raise_exception('9!') }}{% endif %}[TOOL_CALLS] [{{ c.function | tojson }}]", ""
    ),
}
PAIRS = "<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>year</arg_key>\n<arg_value>1</arg_value>\n"
FENCED = f"function<|tool_sep|>lookup\n```json\n{ARGUMENTS}\n```"
IN_TOKENS = "<|tool_calls_begin|><|tool_call_begin|>%s<|tool_call_end|><|tool_calls_end|><|end_of_sentence|>"
FINAL = "<|channel|>final<|message|>Many.<|return|>"
# The format, a turn with a call, and an answer, each as the model would write it.
CASES = {
    "glm4moe": ("glm", f"\n<think></think>\n<tool_call>lookup\n{PAIRS}</tool_call><|observation|>", "Many.<|user|>"),
    "glm4_7": (
        "glm",
        f"Hm.</think><tool_call>lookup{PAIRS.replace(chr(10), '')}</tool_call><|observation|>",
        "So.</think>Many.<|user|>",
    ),
    "gptoss": ("harmony", f" to=functions.lookup<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>", FINAL),
    "deepseekv3_v4": ("deepseek", deepseek(IN_TOKENS % FENCED), deepseek("Many.<|end_of_sentence|>")),
    "deepseekv3_v5": (
        "deepseek",
        deepseek(IN_TOKENS % f"lookup<|tool_sep|>{ARGUMENTS}"),
        deepseek("Many.<|end_of_sentence|>"),
    ),
    "mistral_medium_3_5": ("mistral", f"[TOOL_CALLS]lookup[ARGS]{ARGUMENTS}</s>", "Many.</s>"),
    "older_mistral": (
        "mistral",
        f'[TOOL_CALLS] [{{"name": "lookup", "arguments": {ARGUMENTS}}}]<|im_end|>',
        "Many.<|im_end|>",
    ),
    "kimi": ("kimi", KIMI % ("functions.lookup:0", ARGUMENTS) + "<|im_end|>", "Many.<|im_end|>"),
}
SCHEMAS = toolbox_for(lookup).schemas(["lookup"])


@functools.cache
def chat_for(template, tool_format="auto"):
    return Chat(families.tokenizer_for(SOURCES.get(template) or tiny.template(template)), ChatSettings(), tool_format)


def played(template, replies, **more):
    chat = chat_for(template)
    return play(chat, list(map(chat.codec.encode, replies)), tools=[lookup], context=8000, **more)


@pytest.mark.parametrize("template", CASES)
def test_a_call_is_run_and_the_next_turn_has_the_templates_own_context(template):
    (name, call, answer), chat = CASES[template], chat_for(template)
    episode, contexts = played(template, [call, answer])
    assert (chat.format, results(episode), episode.reply) == (name, ["Oslo in 2"], "Many.")
    assert "Look up a city." in chat.codec.decode(contexts[0]) and len(episode.leaves) == 1
    assert {turn.ids[-1] for turn in episode.turns} <= chat.stop_ids
    assert chat.codec.decode(contexts[1]) == chat.codec.decode(chat.start(episode.messages[:-1], SCHEMAS).ids)


@pytest.mark.parametrize("template", CASES)
def test_a_broken_call_is_an_observation(template):
    _, call, answer = CASES[template]
    episode, contexts = played(template, [call.replace('"Oslo"', "Oslo").replace("</arg_key>", "", 1), call, answer])
    assert [each.status for each in episode.calls] == ["malformed", "ok"] and is_on_record(episode, contexts)
    assert "Error: " in chat_for(template).codec.decode(contexts[1])


@pytest.mark.parametrize("template", CASES)
def test_a_demonstration_has_turns_that_the_policy_could_have_sampled(template):
    chat, (episode, _) = chat_for(template), played(template, CASES[template][1:])
    task = conversation({"messages": episode.messages}, "row", DataSettings(train="a.jsonl"))
    shown = demonstration_episode(task, chat, SCHEMAS)
    again, _ = played(template, [turn.text for turn in shown.turns])
    assert (results(again), again.reply) == (["Oslo in 2"], "Many.")
    assert all([id in chat.stop_ids for id in turn.ids].index(True) == len(turn.ids) - 1 for turn in shown.turns)


def test_gpt_oss_keeps_its_reasoning_through_a_call_and_loses_it_to_the_next_question():
    async def agent(task, policy):
        messages = list(policy.prompt)
        for _ in range(3):
            messages.append(await policy.chat(messages))
            messages += await policy.run_tools(messages[-1]) or [{"role": "user", "content": "Sure?"}]

    think = "<|channel|>analysis<|message|>%s<|end|><|start|>assistant"
    call = f"<|channel|>commentary to=functions.lookup <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
    episode, contexts = played("gptoss", [think % "ALPHA" + call, think % "BETA" + FINAL, FINAL], agent=agent)
    chat = chat_for("gptoss")
    _, second, third = map(chat.codec.decode, contexts)
    assert chat.codec.control_ids["<|end|>"] not in chat.stop_ids and episode.messages[3]["reasoning_content"] == "BETA"
    assert "ALPHA" in second and "ALPHA" not in third and "BETA" not in third and "Many.<|end|>" in third
    task = conversation({"messages": episode.messages[:4]}, "row", DataSettings(train="a.jsonl"))
    assert ["ALPHA" in turn.text for turn in demonstration_episode(task, chat, SCHEMAS).turns] == [True, False]
    assert chat.split(think[:-9] % "Still coming", False, []).said == ""


def test_mistral_goes_on_after_an_empty_reply():
    messages = [{"role": role, "content": text} for role, text in (("user", "A"), ("assistant", ""), ("user", "Why?"))]
    chat = chat_for("mistral_medium_3_5")
    assert chat.codec.decode(chat.start(messages, []).ids).endswith("</s>[INST]Why?[/INST]")


@pytest.mark.parametrize("template", ["gemma", "gemma3", "phi3_5", "phi4_mini", "mistral", "smolvlm"])
def test_templates_without_tools_use_tags_even_if_they_refuse_a_system_prompt(template):
    chat = chat_for(template, "tags")
    episode, contexts = play(chat, [f"<lookup>{ARGUMENTS}</lookup>", "Many."], tools=[lookup])
    assert results(episode) == ["Oslo in 2"] and "Look up a city." in chat.codec.decode(contexts[0])
