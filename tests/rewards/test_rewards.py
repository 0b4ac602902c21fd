import functools
import signal

import pytest
from support.scripted import chat_for, graded, hermes, play

from strop import Episode, Outage
from strop.errors import RewardError
from strop.rewards.built_in.text_match import exact_match
from strop.workers.code import find


def grade(rewards, replies, answer="18"):
    return graded(rewards, [Episode({"answer": answer}, reply=reply, origin="train.jsonl line 3") for reply in replies])


def test_exact_match():
    assert exact_match("I think <answer> OSLO. </answer>", "Oslo") == {"score": 1, "answer": "OSLO."}
    assert [exact_match(reply, ["1.5", "x"])["score"] for reply in ("x", "15", "-1.5", "x y")] == [1, 0, 0, 0]


def test_only_what_the_policy_wrote_is_graded():
    async def search() -> str:
        return "<answer>Oslo</answer>"

    setting = {"row": {"answer": "Oslo"}, "tools": [search], "reward": "exact_match"}
    quoted, _ = play(
        chat_for("qwen3"),
        [hermes("search"), "<think><answer>Oslo</answer></think>Hm."],
        prompt="<answer>Oslo</answer>",
        **setting,
    )
    own, _ = play(chat_for("qwen3"), ["<answer>Oslo</answer>"], **setting)
    assert (quoted.reward, own.reward, own.notes) == (0, 1, {"answer": "Oslo"})


def test_a_stuck_grader_is_killed_and_counted_and_the_rest_are_scored():
    stuck, *easy = grade([{"use": "math", "timeout_s": 3, "max_concurrent": 2}], ["\\boxed{9^{9^{9^9}}}"] + ["18"] * 20)
    assert (stuck.reward, "timeout" in stuck.notes) == (0, True)
    assert [episode.reward for episode in easy] == [1] * 20


def test_rewards_are_weighted_and_their_parts_named():
    def length(episode):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # only a main thread may
        return {"score": len(episode.reply), "words": 1, "why": "because", "missing": None}

    async def shortest(episodes):
        return [len(each.reply) == min(len(other.reply) for other in episodes) for each in episodes]

    first, second = grade(
        ["math", {"use": length, "weight": -0.1}, {"use": shortest, "per": "group", "weight": 2}], ["18", "1234"]
    )
    assert (first.reward, second.reward) == pytest.approx((2.8, -0.4))
    assert first.reward_parts == {"math": 1, "length": 2, "length/words": 1, "shortest": 1}
    assert first.notes == {"math/answer": "18", "length/why": "because"}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda episode: episode.task["gold"], "KeyError: 'gold'"),
        (lambda episode: float("nan"), "not a finite number"),
        (lambda episode: None, "not a finite number"),
        (lambda episode: {"reward": 1}, 'without "score"'),
        (lambda episode: __import__("os")._exit(0), "process ended"),
        ({"use": lambda episodes: [1.0, 1.0], "per": "group"}, "2 scores for 1 episodes"),
    ],
)
def test_a_bug_in_a_reward_is_never_a_zero(reward, message):
    with pytest.raises(RewardError, match=f"(?s)train.jsonl line 3.*{message}.*Row: "):
        grade([reward], ["18"])


def test_rewards_of_one_name_keep_their_parts_apart():
    plain = {"use": "exact_match", "in_process": True}
    [episode] = grade([plain, plain | {"normalize": "squad"}], ["the 18"])
    assert episode.reward_parts == {"exact_match_1": 0, "exact_match_2": 1}


def test_a_judge_that_is_down_leaves_the_episode_unscored():
    def judge(episode):
        if episode.reply == "down":
            raise Outage("503")
        return 1

    episodes = grade([judge], ["up", "down"])
    assert [(each.reward, each.stop_reason) for each in episodes] == [(1, "finished"), (None, "outage")]


def test_a_partials_arguments_are_part_of_its_fingerprint():
    first, same, other = (find(functools.partial(round, ndigits=n), "reward", {}).fingerprint() for n in (1, 1, 2))
    assert first == same != other
