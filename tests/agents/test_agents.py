import asyncio

import pytest
from support.scripted import ScriptedSampler, chat_for, hermes, play, results, runner_for

import strop
from strop.agents.episode_limits import EpisodeLimits
from strop.agents.timer import AgentTimer
from strop.data.tasks import Task
from strop.errors import InputError, RunError
from strop.reporting.metrics import summarize
from strop.sampling.sampler import SamplingParams


@pytest.fixture
def chat():
    return chat_for("qwen2_5")


async def repeat(count: int) -> str:
    return " a" * count


def repeats(count):
    return hermes("repeat", f'{{"count": {count}}}')


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("<tool_call></tool_call>", "not valid JSON"),
        ("<tool_call>[]</tool_call>", 'with "name"'),
        ('<tool_call>{"arguments": {}}</tool_call>', 'with "name"'),
        (hermes("repat"), "no tool 'repat'. Tools: repeat"),
        (repeats('"many"'), "count: Input should be a valid integer"),
        (repeats(1).removesuffix("</tool_call>"), "</tool_call> must follow"),
    ],
)
def test_a_malformed_call_gets_a_short_error_and_is_counted(chat, call, error):
    episode, prompts = play(chat, [call, "Sorry."], tools=[repeat])
    assert error in results(episode)[0] and error in chat.codec.decode(prompts[1])
    metrics = summarize([[episode]])
    assert (metrics["tools/malformed"], metrics["tools/use_rate"], episode.reply) == (1, 0, "Sorry.")


def test_the_limit_of_a_turn_is_not_that_of_the_episode(chat):
    size = len(chat.codec.encode(repeats(1))) + 1
    episode, _ = play(chat, [repeats(1)] * 9, tools=[repeat], per_turn=size + 1)
    assert (episode.sampled_tokens, episode.stop_reason, len(episode.calls)) == (4 * size, "max_turns", 4)


def test_a_turn_that_is_cut_short_runs_no_call(chat):
    episode, _ = play(chat, [repeats(1) + " and more" * 50], tools=[repeat], per_turn=40)
    assert (episode.stop_reason, episode.calls, episode.sampled_tokens) == ("max_tokens", [], 40)


@pytest.mark.parametrize(("count", "turns"), [(19, 2), (20, 1), (21, 1), (4000, 1)])
def test_tool_output_that_fills_the_context_ends_the_episode_with_no_half_frame(chat, count, turns):
    async def fixed() -> str:
        return " a" * size

    size = 20
    limit = len(play(chat, [hermes("fixed"), "Ok."], tools=[fixed])[1][1])
    size = count
    episode, _ = play(chat, [hermes("fixed"), "Ok."], tools=[fixed], context=limit)
    assert (episode.stop_reason, len(episode.turns), episode.segments[-1].author) == ("max_context", turns, "policy")
    assert episode.flat_tokens <= limit


def test_the_limit_on_the_response_counts_from_the_prompt_and_includes_results(chat):
    replies = [repeats(20), " word" * 50]
    _, (first, second) = play(chat, replies, tools=[repeat])
    episode, _ = play(chat, replies, tools=[repeat], response=len(second) - len(first) + 3)
    assert (episode.stop_reason, len(episode.turns[1].ids)) == ("max_context", 3)


def test_an_agents_timer_does_not_count_the_wait_for_the_model():
    async def main():
        async with timer.running(0.05):
            with timer.paused():
                await asyncio.sleep(0.1)
            reached.append("the end of the turn")
            await asyncio.sleep(5)

    timer, reached = AgentTimer(), []
    asyncio.run(main())
    assert reached and timer.has_expired


def test_an_agent_that_rewrites_its_history_forks_and_every_turn_is_kept(chat):
    async def summarise(task, policy):
        first = await policy.chat(policy.prompt)
        await policy.chat([{"role": "user", "content": f"Summary: {first['content']}"}])
        await policy.chat(policy.prompt)

    episode, prompts = play(chat, ["One.", "Two.", "Three."], agent=summarise)
    assert [episode.ids(turn.parent) for turn in episode.turns] == prompts
    assert (len(episode.leaves), episode.reply) == (3, "Three.")
    assert episode.turns[0].parent == episode.turns[2].parent


def test_limits_end_an_agent_that_retries_for_ever_or_works_in_parallel(chat):
    async def stubborn(task, policy):
        while True:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(3):
                        group.create_task(policy.chat(policy.prompt))
            except Exception:
                continue

    episode, _ = play(chat, ["No."] * 9, agent=stubborn)
    assert (episode.stop_reason, len(episode.turns)) == ("max_turns", 4)


def test_an_outage_has_no_reward_even_if_the_agent_swallows_it(chat):
    async def down() -> str:
        raise ConnectionRefusedError("no server")

    async def careless(task, policy):
        try:
            await policy.run_tools(await policy.chat(policy.prompt))
        except Exception:
            return

    async def parallel(task, policy):
        async with asyncio.TaskGroup() as group:
            group.create_task(policy.run_tools(await policy.chat(policy.prompt)))

    for agent in ("tool_loop", careless, parallel):
        episode, _ = play(chat, [hermes("down")], tools=[down], agent=agent)
        assert (episode.stop_reason, episode.reward) == ("outage", None)


def test_a_tool_can_end_the_episode_and_add_a_reward(chat):
    async def submit() -> strop.ToolResult:
        return strop.ToolResult("Thanks.", reward=0.5, done=True)

    episode, prompts = play(chat, [hermes("submit"), "never"], tools=[submit])
    assert (episode.stop_reason, episode.reward, episode.reward_parts) == ("tool_ended", 0.5, {"tool/submit": 0.5})
    assert len(prompts) == 1

    async def broken(task, policy):
        await policy.run_tools(await policy.chat(policy.prompt))
        raise ZeroDivisionError

    with pytest.raises(RunError, match="ZeroDivisionError"):
        play(chat, [hermes("submit")], tools=[submit], agent=broken)


def test_a_row_sees_and_runs_only_the_tools_that_it_names(chat):
    episode, prompts = play(chat, [repeats(1), "Ok."], tools=[repeat, "calculator"], names=["calculator"])
    assert "repeat" not in chat.codec.decode(prompts[0])
    assert "no tool 'repeat'" in results(episode)[0]


def test_a_slow_tool_delays_only_its_own_episode(chat):
    async def wait() -> str:
        await other_is_done.wait()
        return "done"

    async def main():
        runner = runner_for(chat, [{"use": wait, "timeout_s": 5}, repeat])
        task, limits = (
            Task({}, "row", [{"role": "user", "content": "Go."}], None),
            EpisodeLimits(SamplingParams(99), 4, 999),
        )
        slow = asyncio.create_task(runner.group(ScriptedSampler(chat, [hermes("wait"), "Ok."]), task, 1, limits))
        await runner.group(ScriptedSampler(chat, [repeats(1), repeats(2), "Ok."]), task, 1, limits, other_is_done.set)
        return await slow

    other_is_done = asyncio.Event()
    assert results(asyncio.run(main())[0]) == ["done"]


def test_mistakes_in_an_agent_are_named(chat):
    async def broken(task, policy):
        return task["missing"]

    async def idle(task, policy):
        return

    with pytest.raises(RunError, match=r"(?s)broken failed on test row 1.*KeyError: 'missing'"):
        play(chat, [], agent=broken)
    with pytest.raises(RunError, match="without calling"):
        play(chat, [], agent=idle)
    with pytest.raises(InputError, match="async def"):
        play(chat, [], agent=lambda task: None)
