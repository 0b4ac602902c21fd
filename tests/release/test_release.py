"""The two promises: what a release stored still opens, and what it offered is still there."""

import asyncio
import json

import httpx
import pytest
import torch
from safetensors.torch import load_file
from support import runs
from transformers import AutoModelForCausalLM

import strop as package
from release import record
from release.surface import surface
from strop.apis.routes import HttpExchange
from strop.errors import InputError
from strop.serving.tool_server import ToolServer, ToolServerSettings

pytestmark = pytest.mark.parametrize(
    "release", sorted(path.parent for path in record.RECORDS.glob("*/surface.json")), ids=lambda path: path.name
)


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def test_the_public_surface_only_grows(release):
    released, current = recorded(release, "surface"), surface()
    del released["metrics"]  # the resumed runs show those
    lost = {kind: sorted(set(names) - set(current[kind])) for kind, names in released.items()}
    assert lost == {kind: [] for kind in released}


@pytest.mark.parametrize("kind", record.KINDS)
def test_a_released_run_opens_and_goes_on_as_the_release_would_have(release, kind):
    expected = recorded(release, "runs")[kind]
    with record.at_its_place(release):
        assert record.outcome(kind) == expected["stored"]
        run = package.train(package.Recipe.load(kind, "train.steps=4"))
        assert record.outcome(run) == expected["resumed"]
        lines = runs.metrics(run)
    # The last one depends on the optimizer's stored moments.
    assert [line["grad_norm"] for line in lines[1:]] == pytest.approx(expected["grad_norms"], rel=1e-3)
    released = {name for name in recorded(release, "surface")["metrics"] if name.startswith(f"{kind}: ")}
    assert released and released <= {f"{kind}: {name}" for line in lines for name in line}


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("credit=rloo", "advantage: was grpo, is now rloo"),
        ("advantage=rloo", "advantage: was grpo, is now rloo"),
        ("correction=token", "importance_sampling: was auto, is now token"),
        ("importance_sampling=token", "importance_sampling: was auto, is now token"),
    ],
)
def test_a_released_run_refuses_another_algorithm_under_either_spelling(release, override, difference):
    with record.at_its_place(release), pytest.raises(InputError, match=rf"experiment:\n  algorithm.{difference}\n"):
        package.train(package.Recipe.load("full", "train.steps=3", f"algorithm.{override}"))


def test_a_released_run_goes_on_with_the_same_algorithm_under_either_spelling(release):
    for advantage, importance_sampling in (("credit", "correction"), ("advantage", "importance_sampling")):
        with record.at_its_place(release):
            overrides = f"algorithm.{advantage}=grpo", f"algorithm.{importance_sampling}=auto", "train.steps=3"
            run = package.train(package.Recipe.load("full", *overrides))
            start = json.loads((run / "run.json").read_text())["starts"][-1]
        assert (start["step"], start["changes"]) == (2, ["train.steps: was 2, is now 3"])


@pytest.mark.parametrize("kind", record.KINDS)
def test_a_released_run_is_evaluated_rescored_and_exported(release, kind, strop, tmp_path):
    with record.at_its_place(release) as place:
        assert package.evaluate(kind)["reward/mean"] == runs.metrics(kind)[-1]["eval/reward/mean"]
        status, output, _ = strop("rescore", kind, "--json")
        assert (status, json.loads(output)["episodes"], json.loads(output)["changes"]) == (0, 16, [])
        assert strop("export", kind, str(tmp_path / "export"))[0] == 0
        start = load_file(place / "model/model.safetensors")
        saved = load_file(next(place.glob(f"{kind}/checkpoints/*/model/*.safetensors")))
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export").state_dict()
    name = "model.layers.0.mlp.up_proj.weight"
    if kind == "lora":
        down, up = (saved[f"base_model.model.{name}".replace("weight", f"lora_{x}.weight")] for x in "AB")
        saved[name] = start[name] + 32 / 2 * up @ down
    assert not exported[name].equal(start[name])
    torch.testing.assert_close(exported[name], saved[name])


def test_the_released_routes_are_served(release, tmp_path, bubblewrap):
    """An empty request is refused by a route that exists, and not with a 404."""
    (corpus := tmp_path / "corpus.jsonl").write_text('{"text": "one passage"}\n')
    tools = ToolServer(ToolServerSettings(tools=["python", {"use": "search", "corpus": str(corpus)}])).app

    class Service:
        name, ignored, memory = "model", (), None

        def refused(self, refusal):
            pass

    async def model_api(scope, receive, send):
        await HttpExchange(scope, receive, send).handle(lambda exchange: exchange.serve_api(Service(), exchange.path))

    async def is_served(app, route):
        method, path = route.split()
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
            return (await client.request(method, path, json={})).status_code not in (404, 405)

    routes = recorded(release, "routes")
    for app, own in ((tools, routes["tool server"]), (model_api, routes["agent server and gateway"])):
        assert [route for route in [*own, "GET /none"] if not asyncio.run(is_served(app, route))] == ["GET /none"]
