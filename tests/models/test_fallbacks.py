"""A fast path that fails, or gives wrong numbers, costs a run its speed and nothing else. The GPU is SIMULATED."""

import json

import pytest
import torch
from support import runs, simulated_gpu

import strop as package
from strop import api
from strop.models.attention import flex, kernels
from strop.models.attention.in_place import InPlaceAttention
from strop.models.fast_paths import cpu_kernels, linear
from strop.models.fast_paths.switches import TITLES
from strop.models.model import Model
from strop.runtime.local import LocalLauncher

pytest.importorskip("triton", reason="Triton exists only for Linux")

WARNING = "Warning: The run goes on without "


def fail(*args, **named):
    raise RuntimeError("broken on purpose")


def scaled(function):
    return lambda *args, **named: 1.2 * function(*args, **named)


def with_a_wrong_gradient(query, *args, **named):
    return simulated_gpu.flex_attention(1.2 * query - 0.2 * query.detach(), *args, **named)


def wrong_kernel(query, key, value, *args):
    simulated_gpu.launch(query, key, 1.2 * value, *args)


def wrong_layers(function, title, any_shape):
    return lambda *args, **named: function(*args, **named).roll(1, -1)


def wrong_draws(function, title, any_shape):
    return lambda *args: function(*args[:5], args[5] + 1, *args[6:])


def wrong_product_gradient(context, gradient, backward=linear._Product.backward):
    return backward(context, 1.2 * gradient)


FAULTS = {
    "the kernel raises": ("paged_attention", kernels, "launch", fail),
    "the kernel is wrong": ("paged_attention", kernels, "launch", wrong_kernel),
    "flex raises": ("flex_attention", flex, "flex_attention", fail),
    "flex is wrong": ("flex_attention", flex, "flex_attention", scaled(simulated_gpu.flex_attention)),
    "flex's gradient is wrong": ("flex_attention", flex, "flex_attention", with_a_wrong_gradient),
    "the compiler raises": ("compile", "strop.models.layers.compiled", fail),
    "a compiled layer is wrong": ("compile", "strop.models.layers.compiled", wrong_layers),
    "compiled sampling is wrong": ("compile", "strop.sampling.embedded.token_sampling.compiled", wrong_draws),
    "a capture raises": ("cuda_graphs", simulated_gpu.Graph, "__torch_dispatch__", fail),
    "a replay does nothing": ("cuda_graphs", simulated_gpu.Graph, "replay", lambda graph: None),
    "a product raises": ("cpu_products", linear._Product, "forward", fail),
    "a product's gradient is wrong": ("cpu_products", linear._Product, "backward", wrong_product_gradient),
    "decode attention raises": ("cpu_kernels", InPlaceAttention, "attend", fail),
    "decode attention is wrong": ("cpu_kernels", InPlaceAttention, "attend", scaled(InPlaceAttention.attend)),
    "a decode product is wrong": ("cpu_kernels", cpu_kernels, "product", scaled(cpu_kernels.product)),
}


@pytest.fixture
def train(recipe, tmp_path, monkeypatch, capsys):
    """Trains, and checks the result against the plain path's. Returns the paths that are left, and the warnings."""
    recipe = runs.steps(recipe, 2, learning_rate=1e-4) | {"learner": {"micro_batch_tokens": 512}}
    plain = package.train(
        recipe | {"model": {"path": recipe["model"], "kernels": "plain"}, "output": tmp_path / "plain"}
    )
    models, load = [], LocalLauncher._load
    monkeypatch.setattr(
        LocalLauncher, "_load", lambda *args, **named: models.append(load(*args, **named)) or models[-1]
    )

    def outcome(run):
        stored = [each for split in ("train", "eval") for each in package.load_episodes(run, split=split)]
        norms = [line["grad_norm"] for line in runs.metrics(run)[1:]]
        return [[turn.ids for turn in each.turns] for each in stored], norms

    def run():
        capsys.readouterr()
        (ids, norms), (plain_ids, plain_norms) = outcome(package.train(recipe)), outcome(plain)
        assert ids == plain_ids and norms == pytest.approx(plain_norms, rel=1e-3) and any(norms)
        return models[0].fast.on, capsys.readouterr().err.split(WARNING)[1:]

    return run


def all_paths(is_gpu):
    return {path for path in TITLES if path.startswith("cpu") != is_gpu}


@pytest.mark.parametrize("is_gpu", [False, True])
def test_paths_that_work_all_stay_on(train, monkeypatch, is_gpu):
    if is_gpu:
        simulated_gpu.install(monkeypatch)
    assert train() == (all_paths(is_gpu), [])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.long
def test_a_broken_path_alone_is_turned_off_with_one_warning(train, monkeypatch, fault):
    path, *patch = FAULTS[fault]
    if is_gpu := not path.startswith("cpu"):
        simulated_gpu.install(monkeypatch)
    monkeypatch.setattr(*patch)
    left, [warning] = train()
    assert left == all_paths(is_gpu) - {path, *["cuda_graphs"] * (path == "paged_attention")}
    assert warning.startswith(TITLES[path]) and ("broken on purpose" in warning) == fault.endswith("raises")


@pytest.mark.parametrize("fault", ["the kernel raises", "flex raises", "a capture raises"])
def test_so_is_one_that_passes_its_trial_and_fails_later(train, monkeypatch, fault):
    simulated_gpu.install(monkeypatch)
    (path, *patch), build = FAULTS[fault], api.build
    monkeypatch.setattr(api, "build", lambda *args: [build(*args), monkeypatch.setattr(*patch)][0])
    left, [warning] = train()
    assert left == all_paths(True) - {path, *["cuda_graphs"] * (path == "paged_attention")}
    assert "broken on purpose" in warning


def test_a_backward_pass_that_fails_halfway_leaves_no_gradient_behind(train, monkeypatch):
    backward, calls = linear._Lookup.backward, []

    def failing_after_the_trial(context, gradient):
        calls.append(None)
        return backward(context, gradient) if len(calls) == 1 else fail()

    monkeypatch.setattr(linear._Lookup, "backward", failing_after_the_trial)
    left, [_] = train()
    assert left == {"cpu_kernels"}


def test_an_error_that_does_not_come_again_turns_nothing_off(train, monkeypatch):
    backward, calls = linear._Lookup.backward, []

    def failing_once(context, gradient):
        calls.append(None)
        return fail() if len(calls) == 2 else backward(context, gradient)

    monkeypatch.setattr(linear._Lookup, "backward", failing_once)
    assert train() == (all_paths(False), []) and len(calls) > 2


def test_a_bug_in_the_users_loss_is_not_blamed_on_a_fast_path(recipe, monkeypatch, capsys):
    monkeypatch.setattr("strop.training.update.policy_objective", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        package.train(recipe)
    assert WARNING not in capsys.readouterr().err


def test_the_doctor_reports_what_works_and_the_cure_for_what_does_not(strop, monkeypatch):
    simulated_gpu.install(monkeypatch)
    monkeypatch.setattr("strop.learning.passes.micro_batch_sizes", lambda settings, memory: [512])
    monkeypatch.setattr(kernels, "launch", fail)
    monkeypatch.setenv("PATH", "")
    status, output, _ = strop("doctor", "--json")
    found = {each["name"]: each for each in json.loads(output)["findings"]}
    failed = {name for name, each in found.items() if each["status"] == "failed"}
    assert status == 0 and found["FlexAttention, in training"]["seconds"] > 0
    assert failed == {"the paged attention kernel, in sampling", "CUDA graphs, in sampling", "the sandbox"}
    assert "gcc" in found["the paged attention kernel, in sampling"]["cure"]
    assert "apt install bubblewrap" in found["the sandbox"]["cure"] and found["the extra cluster"]["status"] == "ok"


def test_the_doctor_still_reports_when_no_model_runs(strop, monkeypatch):
    monkeypatch.setattr(Model, "__init__", fail)
    status, output, _ = strop("doctor")
    assert status == 0 and "failed    the device: RuntimeError: broken on purpose" in output
    assert f"torch {torch.__version__.partition('+')[0]}" in output and "the sandbox" in output
