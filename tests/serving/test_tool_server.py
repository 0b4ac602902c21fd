import asyncio
import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.databases import pets
from support.processes import eventually
from support.scripted import toolbox_for, use
from support.servers import ask, closed_port, simulated, tool_server

from strop import Episode, Outage
from strop.errors import InputError
from strop.tools.toolbox import Request

TOOLS = """
import asyncio, pathlib, strop

class Tally:
    def __init__(self, task):
        self.total, self.folder = task.get("start", 0), pathlib.Path(__file__).parent

    async def add(self, amount: int):
        self.total += amount
        return strop.ToolResult(self.total, reward=0.5 if amount == 7 else None, done=amount == 7)

    async def hold(self, until: str):
        self.total += 1
        while not (self.folder / until).exists():
            await asyncio.sleep(0.02)
        return self.total

    async def depend(self):
        raise ConnectionError("its backend is down")

    async def close(self):
        (self.folder / f"closed-{self.total}").touch()
"""


@pytest.fixture
def tally(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    return f"{tmp_path / 'tools.py'}:Tally"


def observe(server, id, action, timeout=60, **more):
    body = {"trajectory_ids": [id], "actions": [action], **{key: [value] for key, value in more.items()}}
    status, answer = ask(f"{server.url}/get_observation", body, timeout)
    return answer["observations"][0] if status == 200 else status


def test_many_episodes_keep_their_own_state_though_the_server_pushes_back(tally, tmp_path):
    async def episode(toolbox, start):
        record = Episode({"start": start})
        async with toolbox.open(record, toolbox.chosen(None)) as tools:
            results = await tools.run([Request("add", {"amount": each}) for each in (1, "x", 7)])
        return [(result.status, result.done) for result in results], results[-1].text, record.reward_parts

    async def main(toolbox):
        async with toolbox.running():
            return await asyncio.gather(*(episode(toolbox, start) for start in range(0, 600, 10)))

    with tool_server(tally, "max_episodes=40") as server:
        seen = asyncio.run(main(toolbox_for({"use": "remote", "url": server.url, "max_concurrent": 8})))
        assert ask(f"{server.url}/health")[1]["episodes"] == 0
    statuses = [("ok", False), ("malformed", False), ("ok", True)]
    assert seen == [(statuses, str(start + 8), {"tool/add": 0.5}) for start in range(0, 600, 10)]
    assert len(list(tmp_path.glob("closed-*"))) == 60


def test_a_retry_never_repeats_an_action_and_a_full_queue_pushes_back(tally, tmp_path):
    with tool_server(tally, "max_queue=2") as server, ThreadPoolExecutor() as threads:
        assert [observe(server, "a", "<add>1</add>", call_numbers=n)["obs"].split()[1] for n in (0, 0, 1, 1)] == [
            *"1122"
        ]
        assert observe(server, "a", "<add>1</add>", call_numbers=0)["status"] == "outage"
        # VerlTool's client has no numbers: it gives up waiting, and sends the same again.
        with pytest.raises(TimeoutError):
            observe(server, "b", "<hold>go</hold>", timeout=0.5)
        again = threads.submit(observe, server, "b", "<hold>go</hold>")
        assert eventually(lambda: ask(f"{server.url}/health")[1]["concurrent_requests"] == 2)
        assert observe(server, "c", "<add>1</add>") == 429
        (tmp_path / "go").touch()
        assert again.result() == "\n<result>\n1\n</result>\n"
        assert [observe(server, id, "<hold>go</hold>").split()[1] for id in "bc"] == ["2", "1"]


def test_idle_state_expires_and_its_loss_is_an_outage_that_health_owns_up_to(tally, tmp_path):
    with tool_server(tally, "expire_after_s=0.3") as server:
        observe(server, "a", "<add>5</add>")
        assert eventually((tmp_path / "closed-5").exists)
        assert "expired" in observe(server, "a", "<add>5</add>")["error"]
        assert "restarted" in observe(server, "new", "<add>5</add>", call_numbers=3)["error"]
        assert ask(f"{server.url}/health")[1]["status"] == "healthy"
        toolbox = toolbox_for({"use": "remote", "url": server.url})
        for _ in range(3):
            with pytest.raises(Outage, match="its backend is down"):
                use(toolbox, ("depend", {}))
        status, health = ask(f"{server.url}/health")
        assert (status, health["problems"]) == (503, ["the last calls of depend were outages"])
        server.process.kill()
        with pytest.raises(Outage, match="cannot be reached"):
            use(toolbox, ("add", {"amount": 1}))


def test_it_speaks_verl_tool_search_r1_and_sandbox_fusion(bubblewrap, tmp_path):
    (tmp_path / "corpus.csv").write_text("title,text\nOslo,It is in Norway.\nRome,It is in Italy.\n")
    (tmp_path / "recipe.yaml").write_text(
        "model: unused\ntool_format: sql\n"
        "tools: [python, {use: search, corpus: corpus.csv, index: index}, {use: sql, database_field: db_path}]"
    )
    row = {"db_path": str(pets(tmp_path)), "turns_left": 2}
    wrappers = {
        "Let me see.\n```python\nx = 6\n```\nand\n```python\nprint(x * 7)\n```\n```output": "\n42\n```\n",
        "```python\nprint(1)\n```": "\n```result\n1\n```\n",
        "<python>print(1)</python>": "\n<result>\n1\n</result>\n",
        '<tool_call>{"name": "python", "arguments": {"code": "2"}}</tool_call>': "2",
        "<search> Norway </search>": '\n\n<information>Doc 1(Title: "Oslo") It is in Norway.</information>\n\n',
        "<sql>SELECT name, kind FROM pets LIMIT 1</sql>": "\n\n<observation>  0   1\nRex dog\n"
        "<reminder>You have 2 turns left to complete the task.</reminder></observation>\n\n",
        "<answer>Oslo</answer>": "",
    }
    with tool_server(tmp_path / "recipe.yaml") as server:
        actions = [*wrappers, "Hello"]
        batch = {"trajectory_ids": actions, "actions": actions, "extra_fields": [row] * 8, "is_last_step": [True] * 8}
        _, answer = ask(f"{server.url}/get_observation", batch)
        assert answer["observations"][:-1] == list(wrappers.values()) and "invalid_reason" in answer["observations"][-1]
        assert answer["dones"] == [False] * 6 + [True, False] and answer["valids"] == [True] * 6 + [False] * 2
        assert ask(f"{server.url}/get_observation", batch | {"finish": [True]})[0] == 422

        rome = {"id": "1", "contents": '"Rome"\nIt is in Italy.'}
        assert ask(f"{server.url}/retrieve", {"queries": ["Italy", "Rome"]})[1] == {"result": [[rome], [rome]]}
        client = toolbox_for({"use": "search", "url": f"{server.url}/retrieve"})
        assert use(client, ("search", {"query": "Italy"}))[1] == [("ok", 'Doc 1(Title: "Rome") It is in Italy.')]

        files = {"files": {"a": base64.b64encode(b"hi").decode(), "b": None}, "fetch_files": ["c", "missing"]}
        _, answer = ask(
            f"{server.url}/run_code", {"code": "cat a - >c; exit 3", "language": "bash", "stdin": "!"} | files
        )
        assert (answer["status"], answer["run_result"]["status"], answer["run_result"]["return_code"]) == (
            "Failed",
            "Finished",
            3,
        )
        assert answer["files"] == {"c": base64.b64encode(b"hi!").decode()}
        _, answer = ask(
            f"{server.url}/run_code", {"code": "print(1)\nwhile 1: 0", "language": "python", "run_timeout": 0.5}
        )
        assert [answer["run_result"][key] for key in ("status", "return_code", "stdout")] == [
            "TimeLimitExceeded",
            None,
            "1\n",
        ]
        assert ask(f"{server.url}/run_code", {"code": "", "language": "cobol"})[0] == 422
        assert ask(f"{server.url}/v1/ping") == (200, "pong")
        assert ask(f"{server.url}/health")[1]["episodes"] == 0
        assert ask(f"{server.url}/health", Origin="http://page.example")[0] == 403


def test_a_workspaces_changes_come_back_from_a_server_that_wants_its_token(bubblewrap, monkeypatch):
    with tool_server("bash", STROP_TOKEN="sesame") as server:
        with pytest.raises(InputError, match="api_key_env"):
            toolbox_for({"use": "remote", "url": server.url})
        monkeypatch.setenv("TOKEN", "sesame")
        toolbox = toolbox_for({"use": "remote", "url": server.url, "api_key_env": "TOKEN"})
        episode, _ = use(toolbox, ("bash", {"command": "echo b >> a"}), row={"files": {"a": "a"}})
    assert json.loads(episode.notes["changes"]) == {"a": "ab\n"}


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["calculator", "--host", "0.0.0.0"], "Set STROP_TOKEN"),
        (["search"], "either a `corpus`"),
        (["pyton", "--port", "0"], "Did you mean 'python'"),
    ],
)
def test_a_server_that_cannot_be_safe_and_whole_does_not_start(words, error, monkeypatch):
    monkeypatch.delenv("STROP_TOKEN", raising=False)
    command = [sys.executable, "-m", "strop", "tools", "serve", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and error in done.stderr


def test_the_client_of_a_simulated_verl_tool_server_unwraps_results_and_never_sends_twice():
    def answer(request):
        if request.path == "/health":
            return {"status": "healthy", "tools": ["ipython_code", "finish"]}
        observation = {
            "<python>1</python>": {"obs": "\n<output>\none\n</output>\n", "metrics": {"code_success": 1}},
            "<python>2</python>": {"obs": "", "error": "it raised", "tool_type": "ipython_code"},
            "": "",
        }.get(request.body["actions"][0])
        return (
            (502, "lost")
            if observation is None
            else {"observations": [observation], "dones": [False], "valids": [True]}
        )

    with simulated(answer) as server:
        toolbox = toolbox_for({"use": "remote", "url": f"{server.url}/get_observation"})
        assert use(toolbox, ("python", {"code": "1"}), row={"extra_info": {"a": 1}})[1] == [("ok", "one")]
        _, call, finish = server.requests
        assert call.body["extra_fields"] == [{"a": 1}] and finish.body["finish"] == [True]
        for code, cause in (("2", "it raised"), ("3", "502")):
            with pytest.raises(Outage, match=cause):
                use(toolbox, ("python", {"code": code}))
        assert sum("3" in each.body["actions"][0] for each in server.requests[1:]) == 1
    with closed_port() as url, pytest.raises(Outage, match="cannot be reached"):
        toolbox_for({"use": "remote", "url": url})
