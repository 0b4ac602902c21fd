"""Every family against stock transformers. These tests write the support matrix of docs/models.md."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from support import families
from support.families import CONTEXT, FAMILIES, TEMPERATURE, on_record, play, stock_logprobs
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from strop.errors import InputError
from strop.learning.learner import Batch, LearnerSettings
from strop.learning.native import NativeLearner
from strop.learning.optimizer import Adam
from strop.models import files, rope
from strop.runs.export import export


def stock_model(folder, pins=True):
    config = AutoConfig.from_pretrained(folder)
    rope.pin(config, CONTEXT if pins else None)
    kind = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    return kind.from_pretrained(folder, config=config, attn_implementation="eager")


def weighted(tokens):
    return {"loss": tokens["weight"] * tokens["logprob"], "logprob": tokens["logprob"]}


def agree(model, stock, folder, episodes, **settings):
    """Sampler and learner with stock transformers, and the tree's gradient with that of one sequence after another."""
    expected = stock_logprobs(stock, folder, episodes, model.vocabulary)
    sampled = torch.tensor([value for episode in episodes for turn in episode.turns for value in turn.logprobs])
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0)) / len(expected)
    learner = NativeLearner(model, LearnerSettings(**settings), Adam(), TEMPERATURE)
    output = asyncio.run(learner.forward_backward(Batch(episodes, {"weight": weights}), weighted))
    torch.testing.assert_close(sampled, expected.detach(), atol=1e-3, rtol=0)
    torch.testing.assert_close(output.values["logprob"], expected.detach(), atol=1e-3, rtol=0)
    (weights * expected).sum().backward()
    ours, theirs = (
        {
            name: torch.zeros_like(each) if each.grad is None else each.grad
            for name, each in network.named_parameters()
            if each.requires_grad
        }
        for network in (model.network, getattr(stock, "get_base_model", lambda: stock)())
    )
    assert sum(bool(each.any()) for each in theirs.values()) > 0.7 * len(theirs)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
    return learner, output


def exported(learner, folder, episodes, tmp_path):
    """After a step, plain transformers gives the learner's log-probabilities, with no setting of ours."""
    model = learner.weights()
    asyncio.run(learner.step(1e-3))
    model.forget_copies()
    model.experts = None  # a plain model has no record to replay
    expected = asyncio.run(learner.forward(Batch(episodes))).values["logprob"]
    model.save(tmp_path / "model")
    files.load_tokenizer(folder).save_pretrained(tmp_path / "model")
    export(SimpleNamespace(model=tmp_path / "model"), out := tmp_path / "export")
    with torch.no_grad():
        given = stock_logprobs(stock_model(out, pins=False), out, episodes, model.vocabulary)
    torch.testing.assert_close(given, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_sampler_learner_and_export_agree_with_transformers(name, family_folder, tmp_path, caplog):
    model = families.load(folder := family_folder(name))
    episodes = play(model, folder)
    assert all(len(episode.turns) == 3 for episode in episodes)
    learner, output = agree(model, stock_model(folder), folder, episodes, micro_batch_tokens=4000)
    shares = output.computed_tokens < 0.9 * sum(episode.flat_tokens for episode in episodes)
    assert shares == model.is_tree == ("slow, exact path" not in caplog.text)
    assert all(bool(turn.routes) == bool(model.experts) for episode in episodes for turn in episode.turns)
    replay = "yes" if model.experts else "no" if "cannot be replayed" in caplog.text else ""
    exported(learner, folder, episodes, tmp_path)
    try:
        calls = families.chat_of(folder, "auto").format
    except InputError:
        calls = "tags"
    cells = {"Sampling": "yes" if shares else "slow", "Tree sharing": "yes" if shares else "no", "Export": "yes"}
    cells |= {"Router replay": replay, "Images": "yes" if model.vision else "", "Calls": f"`{calls}`"}
    on_record(name, cells | {"GPU kernels": "yes" if model.fits_kernels else "no"})


@pytest.mark.parametrize("name", FAMILIES)
def test_so_they_do_with_lora_in_small_recomputed_passes(name, family_folder, tmp_path):
    import peft

    model = families.load(folder := family_folder(name), lora={"rank": 2})
    model.save(tmp_path / "start")
    stock = peft.PeftModel.from_pretrained(stock_model(folder), tmp_path / "start", is_trainable=True).eval()
    episodes = play(model, folder)
    learner, _ = agree(model, stock, folder, episodes, micro_batch_tokens=60, activation_checkpointing=True)
    exported(learner, folder, episodes, tmp_path)
    on_record(name, {"LoRA": "yes"})
