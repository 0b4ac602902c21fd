"""Agents in other processes: synchronous functions, commands, and those that strop did not start."""

import asyncio
import os
import subprocess
import sys

import openai
import pytest
import yaml
from support.processes import eventually, is_gone
from support.scripted import ScriptedSampler, chat_for, grader_for, play, toolbox_for
from support.servers import ask, started

import strop
from strop.agents.agent import find_agent
from strop.agents.episode_limits import EpisodeLimits
from strop.agents.runner import Runner
from strop.agents.settings import AgentSettings
from strop.data.tasks import Task
from strop.errors import InputError, RunError
from strop.sampling.sampler import SamplingParams

ASK = """python3 -c '
import os, urllib.request as http
key = {"x-api-key": os.environ["OPENAI_API_KEY"]}
http.urlopen(http.Request(os.environ["OPENAI_BASE_URL"] + "/responses", b"{\\"input\\": \\"Hello\\"}", key))'"""


@pytest.fixture
def chat():
    return chat_for("qwen2_5")


def test_a_synchronous_function_runs_in_a_worker(chat):
    def agent(task, policy):
        client = openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key)
        client.responses.create(model="gpt", input=f"{policy.prompt[0]['content']} {task['n']} {os.getpid()}")

    episode, _ = play(chat, ["Hi."], agent=agent, row={"n": 7})
    start, pid = episode.messages[0]["content"].rsplit(" ", 1)
    assert (episode.reply, start) == ("Hi.", "Go. 7") and int(pid) != os.getpid()


def test_an_unmodified_command_finds_its_episode_in_the_environment(chat, tmp_path):
    (tmp_path / "agent.py").write_text(
        "import json, os, sys, anthropic\n"
        "from agents import Agent, Runner\n"
        "draft = Runner.run_sync(Agent(name='Writer'), sys.stdin.read()).final_output\n"
        "asked = [{'role': 'user', 'content': draft}]\n"
        "anthropic.Anthropic().messages.create(model='claude', max_tokens=99, messages=asked)\n"
        "print(json.load(open(os.environ['STROP_TASK_FILE']))['task'])\n"
    )
    agent, prompt = {"command": f"{sys.executable} agent.py", "folder": str(tmp_path)}, "$(touch pwned); 'é'"
    episode, contexts = play(chat, ["Draft.", "Final."], agent=agent, prompt=prompt, row={"answer": "1", "level": 2})
    assert prompt in chat.codec.decode(contexts[0]) and not (tmp_path / "pwned").exists()
    assert (episode.reply, episode.notes) == ("Final.", {"stdout": "{'level': 2}"})


def test_how_a_command_ends_decides_its_episode(chat):
    with pytest.raises(RunError, match=r"(?s)not found.*status 127"):
        play(chat, [], agent={"command": "no-such-agent"})
    with pytest.raises(RunError, match="without calling"):
        play(chat, [], agent={"command": "true"})
    assert "no database" in play(chat, [], agent={"command": "echo no database >&2; exit 75"})[0].notes["outage"]
    assert play(chat, [], agent={"command": "sleep 60", "timeout_s": 0.2})[0].stop_reason == "outage"
    late, _ = play(chat, ["Hi."], agent={"command": f"sleep 60 & echo $!; {ASK}; sleep 60", "timeout_s": 3})
    assert late.reward == 0 and "timeout_s" in late.notes["agent_error"]
    assert is_gone(int(late.notes["stdout"]))


def test_a_command_dies_with_a_trainer_that_is_killed(tmp_path):
    program = (
        "import asyncio, types, strop, strop.agents.command as command\n"
        "policy = types.SimpleNamespace(prompt=[{'content': ''}], base_url='', api_key='')\n"
        "asyncio.run(command.run_command('echo $$ > new; mv new pid; sleep 60', '.', 'a', strop.Episode({}), policy))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as owner:
        assert eventually((tmp_path / "pid").exists)
        owner.kill()
    assert is_gone(int((tmp_path / "pid").read_text()))


def test_a_command_runs_in_its_recipes_folder_and_idle_keys_are_refused(recipe, tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"agent": {"command": "./agent"}}))
    assert (strop.Recipe.load(path).agent.use, strop.Recipe.load(path).agent.folder) == ("command", str(tmp_path))
    assert strop.Recipe.load("calculator", "agent.command=./agent").agent.folder == os.getcwd()
    for override, words in {
        "agent.port=1": "no effect",
        "reward=reported": "outside",
        "tools=calculator": "their own",
    }.items():
        with pytest.raises(InputError, match=words):
            strop.train(strop.Recipe.load(path, override))


@pytest.mark.long
def test_an_outside_process_opens_plays_and_rewards_the_episodes_of_a_run(recipe, tmp_path):
    recipe["data"].pop("eval")
    recipe |= {"agent": "outside", "reward": "reported", "train": {"steps": 1, "tasks_per_step": 1}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    token = {"Authorization": "Bearer secret"}
    with started("train", tmp_path / "recipe.yaml", STROP_TOKEN="secret") as trainer:
        assert ask(trainer.url, {})[0] == 401
        for number, (_, opened) in enumerate([ask(trainer.url, {}, **token) for _ in range(4)]):
            key, finish = {"x-api-key": opened["api_key"]}, opened["finish_url"]
            assert ask(trainer.url, {}, **key)[0] == 401 and ask(finish, {"reward": 1})[0] == 400
            ask(f"{opened['base_url']}/chat/completions", {"messages": opened["messages"]}, **key)
            for bad in ({}, {"reward": {}}, {"reward": "1"}, {"reward": {"part": 1}}, {"score": 1}):
                assert ask(finish, bad)[0] == 400
            assert (
                ask(finish, {"reward": {"score": number, "twice": 2 * number}} if number else {"outage": "lost"})[0]
                == 200
            )
        assert trainer.process.wait(120) == 0
    episodes = list(strop.load_episodes(recipe["output"]))
    assert [(each.reward, each.reward_parts.get("twice")) for each in episodes] == [
        (None, None),
        (1, 2),
        (2, 4),
        (3, 6),
    ]
    assert episodes[1].task == opened["task"] and episodes[1].advantages[0] < 0 < episodes[3].advantages[0]


def test_an_outside_agents_time_starts_when_it_opens_and_its_silence_is_an_outage(chat):
    async def main():
        async with runner.workers():
            task, url = Task({}, "row", [], None), f"{agent._gateway.listener.url}/episodes"
            playing = asyncio.create_task(
                runner.group(ScriptedSampler(chat, []), task, 1, EpisodeLimits(SamplingParams(9), 4, 99))
            )
            await asyncio.sleep(0.4)
            _, opened = await asyncio.to_thread(ask, url, {})
            [episode] = await playing
            waiting = asyncio.create_task(asyncio.to_thread(ask, url, {}))
            late = await asyncio.to_thread(ask, opened["finish_url"], {})
            await asyncio.sleep(0.5)
        return episode.stop_reason, late[0], (await waiting)[0]

    agent = find_agent(AgentSettings(use="outside", timeout_s=0.1))
    runner = Runner(agent, chat, toolbox_for(), grader_for())
    assert asyncio.run(main()) == ("outage", 404, 410)


def test_a_command_that_prints_without_end_takes_no_room(chat):
    episode, _ = play(chat, ["Hi."], agent={"command": f"{ASK}; yes | head -c 300000000"})
    assert episode.notes["stdout"].startswith("[299,990,000 bytes cut]") and len(episode.notes["stdout"]) < 10_100


def test_what_an_agent_returns_is_its_reported_reward_or_else_warned_of(recipe, capsys):
    async def agent(task, policy):
        await policy.chat(policy.prompt)
        return {"score": 0.25, "part": 1}

    recipe |= {"agent": agent}
    assert strop.evaluate(recipe | {"reward": "reported"})["reward/mean"] == 0.25
    assert "is not used" not in capsys.readouterr().err
    strop.evaluate(recipe)
    assert "returns a value of type dict, which is not used" in capsys.readouterr().err
