"""The GPU's fast paths, against plain references.

Without a GPU, Triton's interpreter runs the kernels, layers are traced and not compiled, and a CUDA graph is simulated
by calling its function again.
"""

import asyncio
import functools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny, trees
from torch._dynamo.testing import CompileCounterWithBackend

import strop
from strop.errors import RunError
from strop.learning.learner import Batch, LearnerSettings
from strop.learning.native import NativeLearner
from strop.learning.optimizer import Adam
from strop.learning.packing import pack_cheaply
from strop.models import layers
from strop.models.attention import flex, paged
from strop.models.attention.paged import Paged, make_plan
from strop.runs.folder import RunFolder
from strop.sampling.embedded import EmbeddedSampler
from strop.sampling.graphs import Decoder
from strop.sampling.sampler import Params, SamplerSettings

pytest.importorskip("triton", reason="Triton exists only for Linux")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture(
    params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)] if DEVICE == "cpu" else ["inductor"]
)
def compiler(request, monkeypatch):
    """Counts compilations."""
    counter = CompileCounterWithBackend(request.param)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    if DEVICE == "cpu":
        monkeypatch.setattr(Decoder, "_record", lambda self, step: step() or step)
        monkeypatch.setattr(paged, "_splits", lambda rows: 1)  # the interpreter is slow
    torch.compiler.reset()
    layers.compiled.cache_clear()
    yield counter
    layers.compiled.cache_clear()


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "window", "dtype"),
    [
        (4, 2, 16, None, torch.float32),
        (3, 1, 24, 70, torch.float32),
        pytest.param(16, 8, 128, None, torch.bfloat16, marks=needs_gpu),
    ],
)
def test_paged_attention_equals_plain_attention(heads, key_heads, size, window, dtype):
    slots = iter(np.random.default_rng(0).permutation(4000))
    long, short = [next(slots) for _ in range(150)], [next(slots) for _ in range(5)]
    shapes = [(long, own) for own in (0, 1, 140, 3, 3, 3, 3, 3, 3, 64)] + [([], 1)] + [(short, 2)] * 6
    paths = [np.array(start + [next(slots) for _ in range(own)]) for start, own in shapes]
    spare = np.array([[next(slots)] for _ in paths])
    table, plan = make_plan(paths, spare)
    assert plan[2].tolist() == [8, *[0] * 7, 2, 0, 1, 6, *[0] * 5]
    assert len(table) == sum(own + 1 for _, own in shapes) + 2 * 150 + 5, "a group lists its shared slots once"

    torch.manual_seed(0)
    random = functools.partial(torch.randn, dtype=dtype, device=DEVICE)
    keys, values, rows = random(4000, key_heads, size), random(4000, key_heads, size), len(paths) + 1
    query, key, value = random(rows, heads, size), random(rows, key_heads, size), random(rows, key_heads, size)
    expected_keys = keys.index_put((torch.from_numpy(spare[:, 0]),), key[:-1])
    table, plan = torch.from_numpy(table).to(DEVICE), torch.from_numpy(np.c_[plan, [0, 0, 1, 0]]).to(DEVICE)
    addresses = torch.tensor([[keys.data_ptr(), values.data_ptr(), table.data_ptr(), 0]], device=DEVICE)
    output = Paged(plan, addresses).at(0)(query, key, value, window, 0.2)

    assert torch.equal(keys, expected_keys) and torch.equal(values[spare[:, 0]], value[:-1])
    assert not output[-1].any(), "padding"
    for row, path in enumerate(paths):
        seen = np.r_[path, spare[row]][-(window or 0) :]
        own_keys, own_values = (each[seen].float().repeat_interleave(heads // key_heads, 1) for each in (keys, values))
        weights = (0.2 * torch.einsum("hd,khd->hk", query[row].float(), own_keys)).softmax(-1)
        expected = torch.einsum("hk,khd->hd", weights, own_values)
        torch.testing.assert_close(output[row].float(), expected, atol=1e-5 if dtype == torch.float32 else 3e-2, rtol=0)


def test_the_kernels_compile_for_an_h100():
    program = """
import triton
from triton.backends.compiler import GPUTarget
from strop.models.attention import kernels

types = dict(plan="*i64", addresses="*i64", outputs="*fp32", log_weights="*fp32", rows="i32", scale="fp32")
sizes = dict(KEY_HEADS=8, GROUP=2, SIZE=128, SPLITS=2, WINDOW=0, BLOCK_M=16, BLOCK_N=64, BLOCK_D=128)
for kernel, constants in ((kernels.store, dict(WIDTH=1024, BLOCK=1024)), (kernels.attend, sizes)):
    signature = {name: "constexpr" if name in constants else types.get(name, "*bf16") for name in kernel.arg_names}
    code = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32)).asm
print(len(code["cubin"]) > 0, "mma" in code["ptx"], "cp.async.cg" in code["ptx"])
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 3, f"tensor cores and 16-byte loads: {done.stdout}{done.stderr[-3000:]}"


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [("qwen3_window", {"rank": 2}), pytest.param("llama", None, marks=[pytest.mark.slow] * (DEVICE == "cpu"))],
)
def test_bursts_sample_what_plain_passes_do_also_after_an_update(model_folder, compiler, architecture, lora):
    model = tiny.load(model_folder(architecture), DEVICE, lora=lora)
    model.fast = False
    plain = EmbeddedSampler(model, tiny.tokenizer().decode, SamplerSettings())
    model.fast = True
    fast = EmbeddedSampler(model, tiny.tokenizer().decode, SamplerSettings())
    start, compilations = [5, 6, 7] * 3, []
    requests = [(start, Params(4, 1)), (start, Params(4, 1)), (start, Params(3, 2, 0.0)), ([9], Params(4, 3, 0.7))]
    requests.append((start, Params(4, 4, stop_ids=frozenset(range(140)))))

    async def sample(sampler, version):
        await sampler.update(model, version)
        turns = await asyncio.gather(*(sampler.generate(*each) for each in requests))
        turns.append(await sampler.generate([*start, *turns[0].ids, 3], Params(1)))  # from what the bursts cached
        assert sampler._engine.cache.room == sampler._engine.cache.capacity
        return [turn.ids for turn in turns], [value for turn in turns for value in turn.logprobs]

    async def main():
        for version in (0, 1):
            (ids, logprobs), (fast_ids, fast_logprobs) = await sample(plain, version), await sample(fast, version)
            assert fast_ids == ids and fast_logprobs == pytest.approx(logprobs, abs=1e-3)
            compilations.append(compiler.frame_count)
            for parameter in model.masters:
                parameter.data.mul_(1.3)

    asyncio.run(main())
    assert 0 < compilations[0] == compilations[1], "programs outlive an update"


@settings(max_examples=25)
@given(trees.batches, st.sampled_from([None, 3, 9]))
def test_flex_tiles_and_mask_show_each_row_exactly_its_ancestors(batch, window):
    [micro] = pack_cheaply(batch, [10_000])
    length = (len(micro.ids) // 4 + 2) * 4
    expected = torch.eye(length, dtype=torch.bool)
    for path in (each.path[: len(each.path) - back] for each in micro.branches for back in range(each.rows)):
        expected[path[-1], path[-(window or 0) :]] = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "_TILE", 4)
        mask = flex.Flex(micro.branches, length, {window}, torch.device("cpu")).masks[window]

    def covered(counts, indices):
        tiles = torch.zeros_like(indices[0, 0], dtype=torch.bool)
        tiles.scatter_(1, indices[0, 0].long(), torch.arange(len(tiles)) < counts[0, 0, :, None])
        return tiles.repeat_interleave(4, 0).repeat_interleave(4, 1)

    partly, fully = covered(mask.kv_num_blocks, mask.kv_indices), covered(mask.full_kv_num_blocks, mask.full_kv_indices)
    rows = torch.arange(length)
    assert torch.equal(fully | partly & mask.mask_mod(0, 0, rows[:, None], rows), expected)
    assert not (partly & fully).any()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_window"])
def test_the_fast_learner_equals_the_plain_one_and_compiles_once_for_a_length(model_folder, compiler, architecture):
    model = tiny.load(model_folder(architecture), DEVICE)
    learner = NativeLearner(model, LearnerSettings(micro_batch_tokens=2048, activation_checkpointing=True), Adam(), 0.8)
    compilations = []
    for size in (40, 50, 45):
        batch = Batch([trees.simple(range(3, size), range(start, start + size)) for start in (3, 3, 60, 90)])
        outputs, gradients = [], []
        for model.fast in (False, True):
            if DEVICE == "cpu":  # there, FlexAttention has no backward pass
                outputs.append(asyncio.run(learner.forward(batch)))
            else:
                outputs.append(asyncio.run(learner.forward_backward(batch, lambda tokens: {"loss": tokens["logprob"]})))
            gradients.append([each.grad for each in model.masters])
            model.network.zero_grad()
        torch.testing.assert_close(outputs[1].values, outputs[0].values, atol=1e-3, rtol=0)
        torch.testing.assert_close(gradients[1], gradients[0], atol=1e-2, rtol=1e-2)
        compilations.append(compiler.frame_count)
    assert 0 < compilations[1] == compilations[2], "the head is compiled for one size, and then for all"


def test_padded_lengths_are_few_and_waste_little():
    assert {flex.padded_length(tokens, 8192) for tokens in range(1, 8193)} == set(range(1024, 8193, 1024))
    assert all(0 <= flex.padded_length(tokens, 8192) - tokens < tokens / 4 for tokens in range(8193, 140_000, 97))
    assert flex.padded_length(131_071, 8192) == 131_072


def test_a_failure_of_the_fast_path_names_the_cure(model_folder, monkeypatch):
    model = tiny.load(model_folder(), DEVICE)
    model.fast = True
    monkeypatch.setattr(layers, "compiled", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(RunError, match=r"(?s)model\.kernels: plain.*ZeroDivisionError"):
        asyncio.run(NativeLearner(model, LearnerSettings(), Adam(), 1.0).forward(Batch([trees.simple([3], [4])])))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu), pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_model_with_random_weights_learns_to_call_a_tool(tmp_path, device):
    """The secret is only in the tool's result, so a right answer takes a call. A GPU takes the fast path."""
    tiny.save_word_model(tmp_path / "model", ["<peek></peek>", "A", "B", "C"])

    class Secret:
        def __init__(self, task):
            self.answer = task["answer"]

        async def peek(self) -> str:
            return self.answer

    async def reward(episode):  # a lucky guess earns nothing
        return bool(episode.calls) and episode.reply[:1] == episode.task["answer"]

    recipe = {
        "model": str(tmp_path / "model"),
        "data": {"train": lambda: [{"prompt": "?", "answer": answer} for answer in "ABC"]},
        "tools": [Secret],
        "tool_format": "tags",
        "reward": reward,
        "rollout": {"samples_per_task": 32, "max_turns": 2, "max_tokens_per_turn": 3},
        "train": {"steps": 80, "tasks_per_step": 3, "learning_rate": 2e-3, "checkpoint_every_steps": 100},
        "device": device,
        "output": str(tmp_path / "run"),
    }
    lines = RunFolder(strop.train(recipe)).metrics()
    print("largest mean gap between sampler and learner:", max(line["logprob_gap/mean"] for line in lines))
    assert lines[0]["reward/mean"] < 0.3 and lines[-1]["reward/mean"] > 0.9
