import pytest
from support.scripted import chat_for, hermes, is_on_record, play
from support.servers import completion, simulated

from strop.errors import RunError

FORMATS = [("qwen3", "hermes"), ("qwen2_5", "tags")]


async def page(number: int) -> str:
    return f"PAGE{number} " + "word " * 100


def reading(tool_format, numbers):
    return [f"<page>{n}</page>" if tool_format == "tags" else hermes("page", f'{{"number": {n}}}') for n in numbers]


@pytest.mark.parametrize(("template", "tool_format"), FORMATS)
def test_a_sliding_window_outlasts_the_context_as_a_few_forks_of_one_episode(template, tool_format):
    chat, replies = chat_for(template, tool_format), [*reading(tool_format, range(16)), "Done."]
    limits = {"tools": [page], "turns": 20, "per_turn": 50, "context": 1100}
    assert play(chat, replies, **limits)[0].stop_reason == "max_context"
    episode, contexts = play(chat, replies, agent="sliding_window", **limits)
    assert episode.stop_reason == "finished" and is_on_record(episode, contexts) and 1 < len(episode.leaves) < 6
    texts = list(map(chat.codec.decode, contexts))
    assert all("Go." in text and f"PAGE{number} " in text for number, text in enumerate(texts[1:]))
    assert "PAGE0 " not in texts[-1] and max(map(len, contexts)) <= 1000


@pytest.mark.parametrize(("template", "tool_format"), FORMATS)
def test_a_summary_is_a_trained_turn_that_replaces_the_history(template, tool_format):
    chat, calls = chat_for(template, tool_format), reading(tool_format, range(3))
    start = len(play(chat, ["."], tools=[page])[1][0])
    agent = {"use": "summary", "above_tokens": start + 200}
    episode, contexts = play(chat, [*calls[:2], "NOTES", calls[2], "Done."], tools=[page], agent=agent, turns=9)
    asked, after, last = map(chat.codec.decode, contexts[2:])
    assert "PAGE0" in asked and "Write those notes" in asked
    assert "Go.\n\nYour notes on the work so far:\nNOTES" in after and "PAGE" not in after and "PAGE2" in last
    assert is_on_record(episode, contexts) and (episode.reply, len(episode.turns)) == ("Done.", 5)
    unwritten = play(chat, [*calls[:2], "<think>So", "Done."], tools=[page], agent=agent, turns=9)[1]
    assert "PAGE1" in chat.codec.decode(unwritten[-1])
    short, _ = play(chat, [*calls[:2], "Done."], tools=[page], agent=agent, turns=3)
    assert short.reply == "Done." and "notes" not in str(short.messages)


def test_a_function_plays_the_user_until_it_returns_nothing():
    def user(task, messages):
        return None if task["wanted"] in messages[-1]["content"] else "No, again."

    chat = chat_for("qwen2_5")
    episode, contexts = play(chat, ["Red.", "Blue."], user=user, row={"wanted": "Blue"})
    assert [each["content"] for each in episode.messages] == ["Go.", "Red.", "No, again.", "Blue."]
    assert is_on_record(episode, contexts) and "user" in [each.author for each in episode.segments]
    assert play(chat, ["Red."] * 2, user=user, row={"wanted": "Blue"}, turns=2)[0].stop_reason == "max_turns"
    assert play(chat, ["Red. " * 9], user=user, row={"wanted": "Blue"}, per_turn=3)[0].stop_reason == "max_tokens"
    with pytest.raises(RunError, match=r"(?s)The user user failed on test row 1.*KeyError"):
        play(chat, ["Red."], user=user)


def test_a_simulated_model_plays_the_user_and_sees_only_what_a_person_would():
    chat, answers = chat_for("qwen3"), [completion("And?"), completion("Thanks. [END]"), (401, "bad key")]
    replies = [*reading("hermes", [1]), "<think>secret</think>Read.", "All."]
    with simulated(lambda request: answers.pop(0)) as server:
        user = {"use": "model", "url": server.url, "model": "m", "instructions_field": "goal"}
        episode, _ = play(chat, replies, tools=[page], user=user, row={"goal": "Be curious."})
        down, _ = play(chat, ["Hello."], user=user, row={"goal": "Be curious."})
    brief, _, *seen = server.requests[1].body["messages"]
    assert brief["content"].endswith("Be curious.") and episode.reply == "All."
    assert [tuple(each.values()) for each in seen] == [
        ("assistant", "Go."),
        ("user", "Read."),
        ("assistant", "And?"),
        ("user", "All."),
    ]
    assert down.reward is None and "bad key" in down.notes["outage"]
