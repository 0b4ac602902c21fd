import asyncio
import gzip
import json
import re
import socket
import subprocess
import sys

import psutil
import pytest
from support.databases import pets
from support.processes import eventually, is_gone
from support.scripted import toolbox_for, use
from support.servers import closed_port, simulated

from strop import Episode, Outage, Recipe
from strop.errors import InputError
from strop.tools.toolbox import Request

ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT"
PASSAGES = [
    {"title": "Oslo", "text": "Oslo is the capital of Norway."},
    {"id": "b", "contents": '"Cats"\nA cat is a small animal that purrs.'},
    {"title": "Bergen", "text": "Bergen is a city in Norway, by the sea."},
]


def queries(name, *texts):
    return [(name, {"query": text}) for text in texts]


def test_built_in_tools_have_keys_of_their_own(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "model: m\ndata: {train: a.jsonl}\nreward: math\ntools:\n- python\n- {use: search, corpus: c.csv}\n"
    )
    loaded = Recipe.load(recipe, "tools.0.keep_state=true", "tools.1.corpus.fields={text: body}")
    assert loaded.tools[0].keep_state and loaded.tools[1].corpus.use == str(tmp_path / "c.csv")
    assert Recipe.model_validate(loaded.model_dump()) == loaded
    for override, error in [
        ("tools.0.top_k=1", "tools.0: unknown key 'top_k'"),
        ("tools.0.in_process=true", "`in_process` has no effect"),
        ("tools.1.url=http://127.0.0.1:1", "either a `corpus`, or the `url`"),
        ("sandbox.url=http://127.0.0.1:1", "`url` has no effect"),
    ]:
        with pytest.raises(InputError, match=error):
            Recipe.load(recipe, override)


def test_a_key_that_a_tool_would_ignore_is_refused():
    with pytest.raises(InputError, match="`max_rows` has no effect with `tool_format: sql`"):
        toolbox_for({"use": "sql", "max_rows": 3}, tool_format="sql")
    with pytest.raises(InputError, match="name` has no effect on the class Request"):
        toolbox_for({"use": Request, "name": "other"})


def test_the_descriptions_that_models_are_trained_on_stay_the_same(bubblewrap):
    search = {"use": "search", "url": "http://127.0.0.1:1"}
    web_search = search | {"use": "web_search", "provider": "searxng"}
    kernel = {"use": "python", "name": "kernel", "keep_state": True}
    toolbox = toolbox_for("calculator", "python", kernel, "bash", "editor", search, web_search, "sql", "zoom")
    functions = [schema["function"] for schema in toolbox.schemas(toolbox.chosen(None))]
    python = "Run Python code, and return what it prints and the value of its last line."
    assert {function["name"]: function["description"] for function in functions} == {
        "calculator": "Evaluate an arithmetic expression, such as (12 + 3) * 4.5.",
        "python": python,
        "kernel": f"{python} Variables last from call to call.",
        "bash": "Run a bash command in your workspace, and return its output. There is no network.",
        "editor": "View a file in your workspace, write it whole, or replace one passage in it.",
        "search": "Search for passages.",
        "web_search": "Search the web.",
        "sql": "Run one SQLite query on the task's database, which is read-only.",
        "zoom": "Look closer at a part of an image.",
    }


def test_sql_reads_the_rows_database_within_limits_and_can_change_nothing(tmp_path):
    before = (database := pets(tmp_path)).read_bytes()
    toolbox = toolbox_for({"use": "sql", "databases": tmp_path, "max_rows": 2, "timeout_s": 0.5})
    refused = [
        "DELETE FROM pets",
        f"ATTACH '{tmp_path}/new' AS b",
        f"VACUUM INTO '{tmp_path}/new'",
        "CREATE TEMP TABLE t(x)",
    ]
    _, seen = use(
        toolbox,
        *queries(
            "sql", "SELECT name, age FROM pets WHERE kind = 'dog';", f"{ENDLESS} x FROM n", f"{ENDLESS} max(x) FROM n"
        ),
        *queries(
            "sql", "SELECT value FROM json_each('[]')", "PRAGMA table_info(pets)", "SELECT zeroblob(1e9)", "SELEC", ""
        ),
        *queries("sql", *refused),
        row={"database": "pets"},
    )
    assert seen[:4] == [
        ("ok", "name | age\nRex | 3\nBo | NULL"),
        ("ok", "x\n1\n2\n[only the first 2 rows]"),
        ("timeout", "Error: the query ran for more than 0.5 s"),
        ("ok", "value\n[no rows]"),
    ]
    assert [status for status, _ in seen[4:]] == ["ok"] + ["error"] * 7
    assert database.read_bytes() == before and not (tmp_path / "new").exists()
    with pytest.raises(InputError, match="no database 'cats'"):
        toolbox.check_row({"database": "cats"}, ["sql"])


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, PASSAGES)).encode()))
    return path


def test_search_keeps_its_index_on_disk_until_the_corpus_changes(corpus, tmp_path):
    tool = {"use": "search", "corpus": corpus, "index": tmp_path / "index"}
    _, seen = use(toolbox_for(tool), *queries("search", "capital of NORWAY?", "zebra", ""))
    oslo, bergen = (f'(Title: "{each["title"]}") {each["text"]}' for each in PASSAGES[::2])
    assert [text for _, text in seen] == [f"Doc 1{oslo}\nDoc 2{bergen}", "No results.", "No results."]
    [about] = tmp_path.glob("index/*/index.json")
    made = about.stat().st_mtime_ns
    toolbox_for(tool)
    assert about.stat().st_mtime_ns == made and json.loads(about.read_text())["format_version"] == 1
    (about.parent / "passages.arrow").write_text("cut")
    with pytest.raises(InputError, match="is damaged"):
        use(toolbox_for(tool))
    corpus.write_bytes(gzip.compress(b'{"text": "A zebra."}'))
    assert use(toolbox_for(tool), *queries("search", "zebra"))[1] == [("ok", 'Doc 1(Title: "") A zebra.')]
    corpus.write_bytes(gzip.compress(b'{"text": "A zebra."}\n{"body": "b"}'))
    with pytest.raises(InputError, match="line 2: a passage needs `text` or `contents`"):
        toolbox_for(tool)


@pytest.mark.slow
def test_dense_search_finds_a_passage_that_shares_no_word(corpus):
    tool = {"use": "search", "corpus": corpus, "embedding": "sentence-transformers/all-MiniLM-L6-v2", "top_k": 1}
    assert "purrs" in use(toolbox_for(tool), *queries("search", "feline pets"))[1][0][1]


@pytest.mark.parametrize("fault", [None, (500, "broken"), {"result": "nonsense"}])
def test_a_retriever_that_stalls_or_fails_is_an_outage_and_not_an_empty_result(fault):
    def answer(request):
        assert request.path == "/retrieve" and request.body["return_scores"] is True
        return fault if request.body["queries"] == ["b"] else {"result": [[{"document": PASSAGES[1], "score": 1}]]}

    with simulated(answer) as server:
        tool = {"use": "search", "url": server.url, "timeout_s": 1}
        assert use(toolbox_for(tool), *queries("search", "a"))[1][0][1].startswith('Doc 1(Title: "Cats") A cat')
        with pytest.raises(Outage, match=server.url):
            use(toolbox_for(tool), *queries("search", "b"))


@pytest.mark.parametrize(
    ("provider", "header", "answer"),
    [
        ("serper", ("X-API-KEY", "k"), {"organic": [{"title": "T", "link": "u", "snippet": "s"}]}),
        ("tavily", ("Authorization", "Bearer k"), {"results": [{"title": "T", "url": "u", "content": "s"}]}),
        (
            "brave",
            ("X-Subscription-Token", "k"),
            {"web": {"results": [{"title": "T", "url": "u", "description": "s"}]}},
        ),
        ("searxng", ("Authorization", None), {"results": [{"title": "T", "url": "u", "content": "s"}]}),
    ],
)
def test_web_search_asks_a_simulated_provider_once_for_each_query(provider, header, answer, monkeypatch):
    async def group(toolbox):
        async with toolbox.running(), toolbox.open(Episode({}), ["web_search"]) as tools:
            return await tools.run([Request("web_search", {"query": "a&b=c"})] * 4)

    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "k")
    answers = [(429, "wait"), answer, (403, "no credit")]
    with simulated(lambda request: answers.pop(0)) as server:
        tool = {"use": "web_search", "provider": provider, "url": server.url}
        for _ in range(2):
            assert {result.text for result in asyncio.run(group(toolbox_for(tool)))} == {'Doc 1(Title: "T") s (u)'}
        [_, request] = server.requests
        assert request.headers[header[0]] == header[1]
        assert "a&b=c" in request.body.values() if request.body else "q=a%26b%3Dc" in request.path
        with pytest.raises(Outage, match="no credit"):
            use(toolbox_for(tool), *queries("web_search", "another"))


def test_web_search_names_the_missing_key(monkeypatch):
    monkeypatch.delenv("SERPER_API_KEY", raising=False)
    with pytest.raises(InputError, match="SERPER_API_KEY"):
        toolbox_for({"use": "web_search", "provider": "serper"})


MCP_SERVER = """
import asyncio, os, sys
from mcp.server import MCPServer

server, counts = MCPServer("test", log_level="CRITICAL"), []

@server.tool(name="count-up")
def count(by: int) -> str:
    '''Count.'''
    counts.append(by)
    return f"{sum(counts)} {os.getpid()} {os.environ.get('PASSED')} {os.environ.get('KEPT')}"

@server.tool()
async def misbehave(how: str) -> str:
    await asyncio.sleep(60) if how == "hang" else os._exit(1) if how == "die" else 1 / 0

server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
"""


@pytest.fixture
def mcp_command(tmp_path):
    (tmp_path / "server.py").write_text(MCP_SERVER)
    return [sys.executable, str(tmp_path / "server.py")]


def misbehaving(toolbox):
    calls = [
        ("count-up", {"by": "x"}),
        *(("misbehave", {"how": how}) for how in ("raise", "hang")),
        ("count-up", {"by": 2}),
    ]
    _, seen = use(toolbox, *calls)
    assert [status for status, _ in seen] == ["malformed", "error", "timeout", "ok"]
    return seen[-1][1].split()


def test_an_mcp_server_over_stdio(mcp_command, monkeypatch):
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("KEPT", "secret")
    toolbox = toolbox_for({"use": "mcp", "command": mcp_command, "pass_env": "PASSED", "timeout_s": 1})
    assert toolbox.schemas(["count-up"])[0]["function"]["parameters"]["required"] == ["by"]
    total, pid, *variables = misbehaving(toolbox)
    assert (total, variables) == ("2", ["yes", "None"]) and is_gone(int(pid))

    async def episode(name, arguments):
        async with toolbox.open(Episode({}), [name]) as tools:
            return (await tools.run([Request(name, arguments)]))[0].text

    async def main():
        async with toolbox.running():
            with pytest.raises(Outage, match="MCP server"):
                await episode("misbehave", {"how": "die"})
            return await episode("count-up", {"by": 1})

    assert asyncio.run(main()).startswith("1 ")


def test_an_mcp_server_for_each_episode_keeps_their_states_apart(mcp_command):
    toolbox = toolbox_for({"use": "mcp", "command": mcp_command, "keep_state": True, "only": "count-up"})

    async def episode(by):
        async with toolbox.open(Episode({}), toolbox.chosen(None)) as tools:
            return [result.text.split()[0] for result in await tools.run([Request("count-up", {"by": by})] * 2)]

    async def main():
        async with toolbox.running():
            return await asyncio.gather(episode(1), episode(10))

    assert toolbox.chosen(None) == ["count-up"] and asyncio.run(main()) == [["1", "2"], ["10", "20"]]


def test_an_mcp_server_over_http_that_stalls_is_an_outage(mcp_command, monkeypatch):
    monkeypatch.setattr("strop.tools.built_in.mcp._HEALTH_S", 2)
    with closed_port() as url:
        with pytest.raises(Outage, match="does not answer"):
            toolbox_for({"use": "mcp", "url": url})
        port = int(re.search(r"\d+$", url)[0])

    def listens():
        with socket.socket() as trial:
            return not trial.connect_ex(("127.0.0.1", port))

    async def stalled(toolbox, process):
        async with toolbox.running(), toolbox.open(Episode({}), ["count-up"]) as tools:
            await tools.run([Request("count-up", {"by": 1})])
            process.suspend()
            await tools.run([Request("count-up", {"by": 1})])

    with subprocess.Popen([*mcp_command, str(port)]) as server:
        try:
            assert eventually(listens)
            toolbox = toolbox_for({"use": "mcp", "url": f"{url}/mcp", "timeout_s": 1})
            assert misbehaving(toolbox)[0] == "2"
            with pytest.raises(Outage, match="does not answer"):
                asyncio.run(stalled(toolbox, psutil.Process(server.pid)))
        finally:
            server.kill()
