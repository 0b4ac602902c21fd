import pytest
from hypothesis import given
from support import trees

from strop.episodes.episode import Episode, Segment
from strop.runs.episodes import load_episodes, store
from strop.runs.folder import RunFolder


@given(trees.episodes())
def test_leaves_cover_every_segment_and_flat_tokens_count_each_branch(episode):
    assert {id(each) for leaf in episode.leaves for each in episode.path(leaf)} == set(map(id, episode.segments))
    assert episode.flat_tokens == sum(len(episode.ids(leaf)) for leaf in episode.leaves)


@given(trees.episodes())
def test_following_ids_reuses_all_that_the_tree_holds(episode):
    for leaf in episode.leaves:
        found, rest = episode.follow([*episode.ids(leaf), 99])
        assert (episode.ids(found), rest) == (episode.ids(leaf), [99])


def test_context_is_reused_and_a_repeated_sample_is_not():
    episode = trees.simple([1, 2], [3])
    assert episode.append(trees.segment(None, "prompt", [1, 2])) == 0
    assert episode.append(trees.segment(0, "policy", [3])) == 2
    assert episode.sampled_tokens == 2


def test_only_sampled_tokens_have_logprobs():
    with pytest.raises(ValueError, match="log-probability"):
        Segment(0, "policy", (1, 2), logprobs=(-1.0,), versions=((0, 2),))
    with pytest.raises(ValueError, match="log-probability"):
        Segment(0, "template", (1,), logprobs=(0.0,), versions=((0, 1),))
    with pytest.raises(ValueError, match="needs a context"):
        Episode({}).append(trees.segment(None, "policy", [1]))


@given(batch=trees.batches)
def test_stored_episodes_come_back_whole(tmp_path_factory, batch):
    run = RunFolder(tmp_path_factory.mktemp("run"))
    run.write_info({})
    batch[0].task, batch[0].reward_parts, batch[0].notes = {"a": [1, {"b": None}], "é": 2**70}, {"x": 0.1}, {"n": "é"}
    store(run, "train", 1, batch)
    assert list(load_episodes(run.path)) == batch
