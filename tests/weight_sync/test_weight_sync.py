"""Buckets, and the choice of a transport. tests/learning/test_conformance.py sends real weights from every learner."""

import pytest
import torch

import strop
from strop.config.resolve import resolve
from strop.weight_sync.buckets import Manifest
from strop.weight_sync.transports import TRANSPORTS, find_transport


def test_buckets_have_a_fixed_size_split_large_tensors_and_carry_every_element():
    sent = {name: torch.rand(size) for name, size in {"a": 3, "b": 0, "c": 11, "d": 1}.items()}
    received = {name: torch.zeros_like(tensor) for name, tensor in sent.items()}
    manifest = Manifest([(name, len(tensor)) for name, tensor in sent.items()], torch.float32, bucket_bytes=16)
    buckets = list(manifest.empty_buckets(torch.device("cpu")))
    assert [len(bucket.values) for bucket in buckets] == [4, 4, 4, 3]
    pieces = [
        (piece.start, piece.end, piece.offset) for bucket in buckets for piece in bucket.pieces if piece.name == "c"
    ]
    assert pieces == [(0, 1, 3), (1, 5, 0), (5, 9, 0), (9, 11, 0)]
    for bucket in buckets:
        bucket.copy_from(sent)
        bucket.copy_into(received)
    torch.testing.assert_close(received, sent, atol=0, rtol=0)


def test_each_sampler_gets_the_transport_that_reaches_it():
    assert find_transport("auto", "embedded") is TRANSPORTS["collective"]
    assert find_transport("auto", "vllm") is find_transport("disk", "sglang") is TRANSPORTS["disk"]


@pytest.mark.parametrize(
    ("sampler", "error"),
    [
        ({"weight_sync": "collective"}, "no effect"),
        ({"use": "vllm", "weight_sync": "disc"}, "Did you mean 'disk'"),
        ({"use": "vllm", "weight_sync": "collective"}, "cannot reach the sampler vllm. Use disk"),
    ],
)
def test_a_transport_that_cannot_be_used_is_refused(recipe, sampler, error):
    with pytest.raises(ValueError, match=error):
        resolve(strop.Recipe.model_validate(recipe | {"sampler": sampler}))
