"""The CPU's kernels and in-place gradients, against torch's own operations."""

import functools
import platform

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import tiny

from strop.learning.picked import PickedLogprobs
from strop.models.attention.blocks import BlockLayout
from strop.models.attention.layout import Branch
from strop.models.fast_paths import cpu_kernels, linear, matmul
from strop.models.fast_paths.switches import FastPaths
from strop.models.memory import activations, slabs
from strop.sampling.embedded.sampler import EmbeddedSampler
from strop.sampling.sampler import SamplerSettings

needs_compiler = pytest.mark.skipif(not cpu_kernels.has_compiler(), reason="needs Linux and a C compiler")
_NARROWER = ["-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else []


def with_own_library(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_library", functools.cache(cpu_kernels._library.__wrapped__))


@pytest.fixture(scope="module", params=["-O3", *_NARROWER])
def vector_width(request):
    """The kernels as they are built for this CPU, and for ones with narrower vectors."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_kernels, "_FLAGS", (*cpu_kernels._FLAGS, request.param))
        with_own_library(patch)
        yield


@needs_compiler
@given(rows=st.integers(1, 70), width=st.integers(1, 70), height=st.integers(cpu_kernels.LEAST_OUTPUTS, 70))
def test_a_product_is_torchs_for_any_shape(vector_width, rows, width, height):
    generator = torch.Generator().manual_seed(rows)
    inputs, weight = torch.randn(width, rows, generator=generator).T, torch.randn(height, width, generator=generator)
    torch.testing.assert_close(cpu_kernels.product(inputs[None], weight)[0], inputs @ weight.T, atol=1e-4, rtol=0)


@needs_compiler
@given(
    shapes=st.lists(st.tuples(st.integers(1, 15), st.integers(0, 40)), min_size=1, max_size=5),
    heads=st.sampled_from([(1, 1, 16), (6, 2, 48), (4, 4, 64)]),
    window=st.sampled_from([None, 1, 7]),
)
def test_attention_in_place_is_that_over_copied_keys(vector_width, shapes, heads, window):
    rng, (query_heads, key_heads, size) = np.random.default_rng(0), heads
    branches = [Branch(rng.permutation(60)[: rows + before], rows) for rows, before in shapes]
    query = torch.from_numpy(3 * rng.normal(size=(sum(each.rows for each in branches), query_heads, size))).float()
    cached = torch.from_numpy(rng.normal(size=(2, 60, key_heads, size))).float()
    layouts = [BlockLayout(branches, torch.device("cpu"), lambda *_: cached, in_place) for in_place in (True, False)]
    torch.testing.assert_close(*(each.at(0)(query, query, query, window, 0.3) for each in layouts), atol=1e-4, rtol=0)


@needs_compiler
@pytest.mark.parametrize(("compiler", "warns"), [("no-such-compiler", False), ("false", True)])
def test_a_missing_or_broken_compiler_leaves_the_packed_products(model_folder, monkeypatch, caplog, compiler, warns):
    monkeypatch.setenv("CC", compiler)
    with_own_library(monkeypatch)
    EmbeddedSampler(model := tiny.load(model_folder()), str, SamplerSettings())
    assert "cpu_kernels" not in model.fast and ("the C compiler failed" in caplog.text) == warns
    assert ("cpu_products" in model.fast) == linear.has_cpu_products()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize(("rows", "inner", "columns"), [(37, 5, 11), (11, 5, 37), (1, 9, 200), (200, 1, 1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_onednns_products_are_torchs_in_any_layout_and_in_blocks(monkeypatch, rows, inner, columns, is_transposed):
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(matmul, "_LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(matmul, "_BLOCK_ELEMENTS", 100)
    monkeypatch.setattr(torch, "mm", None)
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(rows, inner, generator=generator), torch.randn(inner, columns, generator=generator)
    if is_transposed:
        left, right = left.T.contiguous().T, right.T.contiguous().T
    output = matmul.matmul_into(torch.full((rows, columns), torch.nan), left, right)
    torch.testing.assert_close(matmul.matmul(left, right), left @ right)
    torch.testing.assert_close(output, left @ right)
    torch.testing.assert_close(matmul.matmul_into(output, left, right, accumulate=True), 2 * left @ right)


def test_gradients_add_up_in_place_also_where_a_layer_changes_a_kept_product(monkeypatch):
    monkeypatch.setattr(slabs, "_SMALL_BYTES", 0)

    def gradients(paths):
        torch.manual_seed(0)
        network = torch.nn.ModuleList(
            [torch.nn.Embedding(9, 4, padding_idx=2), *(torch.nn.Linear(4, 4) for _ in "abc")]
        )
        linear.use_cpu_products(network, FastPaths(paths))
        embed, first, second, third = network

        def layer(states):
            return third(second(first(states).mul_(2).tanh()).sin()).cos()

        for ids in ([[1, 2, 1]], [[5, 1]]):
            states = embed(torch.tensor(ids))
            (activations.checkpoint_selectively(layer, states) if paths else layer(states)).sum().backward()
        return [each.grad for each in network.parameters()]

    torch.testing.assert_close(gradients(["cpu_products"]), gradients([]))


def test_the_heads_gradient_takes_the_logits_own_memory_unless_they_are_still_needed():
    logits, targets, readers = torch.randn(9, 7, requires_grad=True), torch.arange(9) % 5, []
    tempered, raw = (logits[:, :5] / 0.7).log_softmax(1), logits.log_softmax(1)
    [expected] = torch.autograd.grad((tempered[range(9), targets] + 2 * raw[range(9), targets]).sum(), logits)
    made = logits.clone()
    policy, plain = (PickedLogprobs.apply(made, targets, *own, readers) for own in ((5, 0.7), (7, 1.0)))
    (policy + 2 * plain).sum().backward()
    torch.testing.assert_close(logits.grad, expected)
    assert not made.equal(logits)


def test_a_slab_is_used_again_only_once_all_of_its_tensors_have_gone(monkeypatch):
    monkeypatch.setattr(slabs, "_idle", [])
    source, size = slabs.Slabs(), slabs._SLAB_BYTES // 8
    first, second = source.empty(size).fill_(1), source.empty(size)
    address, view = first.data_ptr(), first[:1]
    del first, second
    others = [source.empty(size).fill_(2) for _ in range(4)]
    assert view.item() == 1 and address not in [each.data_ptr() for each in others]
    del view
    assert source.empty(size).data_ptr() == address
