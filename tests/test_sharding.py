"""Two FSDP2 ranks against one device."""

import asyncio
import math
import random

import pytest
import torch
from safetensors.torch import load_file
from support import families, ranks, tiny
from support.ranks import policy_loss, value_loss
from transformers import AutoModelForCausalLM

from strop.episodes.episode import Episode, Segment
from strop.learning.balance import deal
from strop.learning.learner import Batch, LearnerSettings
from strop.learning.native import NativeLearner
from strop.learning.optimizer import Adam
from strop.learning.ranks import Crew, Ranks
from strop.models import transfer
from strop.models.model import Model
from strop.models.values import ValueModel

ADAM = Adam(max_grad_norm=0.5, weight_decay=0.1)
TINY_BUCKETS = {"bucket_mb": 0.003}


def episode(group, turns, size, forks=False, ids=tiny.VOCABULARY):
    """Turns with a tool's output between them. A group shares its prompt."""
    rng, made = random.Random(f"{group}/{turns}/{size}"), Episode({}, group=group)
    leaf = made.append(Segment(None, "prompt", tuple(range(group + 3, group + 9))))
    for _ in range(turns):
        sampled, shown = (tuple(rng.choices(range(ids), k=size)) for _ in range(2))
        leaf = made.append(Segment(leaf, "policy", sampled, "", (0.0,) * size, ((0, size),)))
        leaf = made.append(Segment(0 if forks else leaf, "tool", shown))
    return made


MIXED = [episode(0, 2, 3), episode(0, 3, 2, forks=True), episode(1, 1, 5), episode(1, 2, 4), episode(2, 2, 1)]


def batch_of(episodes):
    size, generator = sum(each.sampled_tokens for each in episodes), torch.Generator().manual_seed(0)
    return Batch(episodes, {"weight": torch.randn(size, generator=generator)}, torch.full((size,), float(size)))


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    both = [ranks.Process(), ranks.Process()]
    yield both, transfer.Meeting(str(tmp_path_factory.mktemp("ranks") / "store"), 2, 60)
    for each in both:
        each.close()


@pytest.fixture
def learners(processes):
    both, meeting = processes

    async def on_both(function):
        return await asyncio.gather(*(each.run(function) for each in both))

    async def make(model, kind=Model, trained=None, **settings):
        settings = {"micro_batch_tokens": 32} | TINY_BUCKETS | settings
        own = kind, model, trained and trained / "model", settings, ADAM
        await asyncio.gather(*(each.run(ranks.make_rank, meeting, number, *own) for number, each in enumerate(both)))
        one = NativeLearner(ranks.load(*own[:3]), LearnerSettings(), ADAM, 0.7)
        return one, Ranks(Crew(both), "rank", 32, settings.get("max_context_ranks", 1))

    make.on_both = on_both
    return make


async def compare(one, two, on_both, episodes, loss=policy_loss, steps=2, atol=1e-5):
    """Two steps, since LoRA's and a critic's first gradients are zero in most places."""
    for _ in range(steps):
        expected, given = [await each.forward_backward(batch_of(episodes), loss) for each in (one, two)]
        torch.testing.assert_close(dict(given.values), dict(expected.values), atol=1e-4, rtol=1e-4)
        named, passes = one.weights().named_parameters(), await on_both(ranks.passes)
        wanted = {name: each.grad for name, each in named.items() if each.requires_grad}
        torch.testing.assert_close((await on_both(ranks.gradients))[0], wanted, atol=atol, rtol=0)
        assert await two.step(1e-4) == pytest.approx(await one.step(1e-4), rel=1e-4)
    return passes


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("architecture", "model", "settings"),
    [
        ("llama", {}, {}),
        ("qwen2", {}, {"offload": True, "activation_checkpointing": True}),
        ("qwen3_window", {}, {"shard_ranks": 1}),
        ("qwen3", {"lora": {"rank": 3}}, {}),
    ],
)
def test_two_ranks_have_the_gradient_of_one(architecture, model, settings, learners, model_folder):
    async def main():
        both = await learners({"path": model_folder(architecture), **model}, **settings)
        return await compare(*both, learners.on_both, MIXED)

    assert all(1 in passes for passes in asyncio.run(main()))


@pytest.mark.cluster
@pytest.mark.parametrize("name", families.FAMILIES)
def test_so_they_do_for_every_family_and_save_a_model_that_transformers_loads(name, learners, family_folder, tmp_path):
    """With vision, one rank has passes with images while the other has none."""
    model = families.load(folder := family_folder(name))
    episodes = families.play(model, folder)[1:3]
    teams = {"max_context_ranks": 2, "micro_batch_tokens": 64} if name == "gpt-oss" else {"micro_batch_tokens": 4000}

    async def main():
        settings = {"path": folder, "rope_tokens": families.CONTEXT, "vocabulary": model.vocabulary}
        one, two = await learners(settings, bucket_mb=1, **teams)
        for batch in (episodes, [episodes[0], episode(5, 1, 3, ids=200)]):
            await compare(one, two, learners.on_both, batch, steps=1, atol=2e-4)
        await two.save(tmp_path)
        one.weights().experts = None
        return (await one.forward(Batch(episodes))).values["logprob"]

    expected = asyncio.run(main())
    given = families.stock_logprobs(
        families.stock_model(tmp_path / "model", pins=False), folder, episodes, model.vocabulary
    )
    torch.testing.assert_close(given.detach(), expected, atol=5e-3, rtol=0)
    families.on_record(name, {"FSDP2": "yes"})


@pytest.mark.cluster
@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_so_does_a_critic(architecture, learners, model_folder, tmp_path):
    async def main():
        one, two = await learners({"path": model_folder(architecture)}, ValueModel)
        await compare(one, two, learners.on_both, MIXED, value_loss)
        await two.save(tmp_path)
        loaded, _ = await learners({"path": model_folder(architecture)}, ValueModel, tmp_path)
        return [(await each.forward(Batch(MIXED), ["value"])).values["value"] for each in (one, loaded)]

    expected, loaded = asyncio.run(main())
    assert expected.abs().max() > 1e-3 and torch.allclose(loaded, expected, atol=1e-5)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("episodes", "passes"),
    [
        ([episode(0, 1, 30), episode(1, 1, 30), episode(2, 1, 29), episode(3, 4, 26)], [[1, 0, 0], [1, 1, 1]]),
        ([episode(0, 2, 3)], [[1], [0]]),
    ],
)
def test_a_rank_with_fewer_passes_or_none_keeps_step(episodes, passes, learners, model_folder):
    async def main():
        return await compare(*await learners({"path": model_folder("qwen2")}), learners.on_both, episodes)

    assert asyncio.run(main()) == passes


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("architecture", "model"), [("qwen3_window", {}), ("odd_heads", {}), ("llama", {"lora": {"rank": 3}})]
)
def test_only_long_episodes_are_computed_by_both_ranks_together(architecture, model, learners, model_folder):
    late = Episode({}, segments=[Segment(None, "prompt", tuple(range(50))), Segment(0, "demonstration", (1, 2))])

    async def main():
        both = await learners({"path": model_folder(architecture), **model}, max_context_ranks=2)
        await compare(*both, learners.on_both, [late])  # one rank has no token to train on
        return await compare(*both, learners.on_both, [*MIXED, episode(3, 3, 9), episode(3, 2, 16, forks=True)])

    assert all({1, 2} <= set(passes) for passes in asyncio.run(main()))


@pytest.mark.cluster
def test_all_ranks_skip_an_update_that_is_not_finite_on_one(learners, model_folder):
    async def main():
        one, two = await learners({"path": model_folder()})
        (batch := batch_of(MIXED)).columns["weight"][0] = math.inf
        await two.forward_backward(batch, policy_loss)
        assert not any(map(math.isfinite, await two.call("step", 1.0)))
        await compare(one, two, learners.on_both, MIXED)

    asyncio.run(main())


@pytest.mark.cluster
@pytest.mark.parametrize("lora", [None, {"rank": 3}])
def test_a_checkpoint_moves_between_one_rank_and_two(lora, learners, model_folder, tmp_path):
    model = {"path": model_folder(), "lora": lora}

    async def train(learner):
        await learner.forward_backward(batch_of(MIXED), policy_loss)
        await learner.step(0.01)
        return (await learner.forward(Batch(MIXED))).values["logprob"]

    async def main():
        steady, _ = moving = await learners(model)
        await train(learner := moving[0])
        for step, size in enumerate((2, 1)):
            await learner.save(folder := tmp_path / str(step))
            learner = (await learners(model, trained=folder))[size - 1]
            await learner.load(folder)
            torch.testing.assert_close(await train(learner), await train(steady), atol=2e-3, rtol=0)

    asyncio.run(main())
    assert (
        load_file(tmp_path / "0/optimizer.safetensors").keys() == load_file(tmp_path / "1/optimizer.safetensors").keys()
    )


@pytest.mark.cluster
def test_bf16_ranks_keep_fp32_masters_and_export_an_untied_model(learners, model_folder, tmp_path):
    async def main():
        one, two = await learners({"path": model_folder(), "dtype": "bfloat16"})
        expected, given = [await each.forward_backward(batch_of(MIXED), policy_loss) for each in (one, two)]
        assert (expected.values["logprob"] - given.values["logprob"]).abs().mean() < 0.05
        await two.step(1e-7)
        await two.save(tmp_path)
        await two.export(tmp_path / "export", True)

    asyncio.run(main())
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (model_folder(), tmp_path / "model"))
    assert all(0 < (after[name] - before[name]).abs().max() < 1e-6 for name in before)
    exported = load_file(tmp_path / "export/model.safetensors")
    assert exported["lm_head.weight"].equal(after["model.embed_tokens.weight"].bfloat16())


def test_a_model_that_is_written_in_parts_loads_in_transformers(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_PART_BYTES", 40_000)
    asyncio.run(tiny.load(model_folder()).export(tmp_path, unties=True))
    original, loaded = map(AutoModelForCausalLM.from_pretrained, (model_folder(), tmp_path))
    assert len(list(tmp_path.glob("*.safetensors"))) > 3 and not loaded.config.tie_word_embeddings
    assert tiny.stock_logprobs(loaded, [*range(9)]).equal(tiny.stock_logprobs(original, [*range(9)]))


def test_buckets_have_a_fixed_size_and_split_large_tensors():
    made = list(transfer.buckets([("a", 3), ("b", 0), ("c", 11), ("d", 1)], 4))
    assert list(map(transfer.length, made)) == [4, 4, 4, 3]
    assert [(each.start, each.end, each.place) for bucket in made for each in bucket if each.name == "c"] == [
        (0, 1, 3),
        (1, 5, 0),
        (5, 9, 0),
        (9, 11, 0),
    ]


def test_ranks_get_even_shares_and_groups_stay_together_where_they_can():
    episodes = [episode(group, 2, 1 + (group * 7 + sample) % 9) for group in range(16) for sample in range(4)]
    shares = deal(episodes, 4, 999, 1)[1]
    loads = [sum(episodes[index].sampled_tokens for index in share) for share in shares]
    assert sorted(index for share in shares for index in share) == list(range(64)) and max(loads) < 1.1 * min(loads)
    assert sum(len({episodes[index].group for index in share}) for share in shares) <= 20
    assert all(deal(episodes[:4], 4, 999, 1)[1]) and list(deal([episode(0, 1, 99), *MIXED], 8, 50, 8)) == [1, 8]
