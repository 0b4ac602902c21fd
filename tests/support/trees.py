"""Random episodes with forks, over so few token ids that much is shared by chance."""

from hypothesis import strategies as st

from strop.episodes.episode import Episode, Segment


def segment(parent, author, ids):
    sampled = len(ids) if author == "policy" else 0
    return Segment(parent, author, tuple(ids), "", (-1.0,) * sampled, ((0, sampled),) if sampled else ())


def simple(prompt, reply, reward=None):
    return Episode({}, reward=reward, segments=[segment(None, "prompt", prompt), segment(0, "policy", reply)])


@st.composite
def episodes(draw):
    ids = st.lists(st.integers(3, 5), min_size=1, max_size=6)
    episode = simple(draw(ids), draw(ids))
    for _ in range(draw(st.integers(0, 6))):
        last = len(episode.segments) - 1
        parent = draw(st.one_of(st.just(last), st.integers(0, last), st.none()))
        author = "prompt" if parent is None else draw(st.sampled_from(["policy", "tool"]))
        episode.append(segment(parent, author, draw(ids)))
    return episode


batches = st.lists(episodes(), min_size=1, max_size=5)


def flat_rows(batch):
    """For each turn, all ids up to its end and how many of them it sampled."""
    return [
        (episode.ids(index), len(each.ids))
        for episode in batch
        for index, each in enumerate(episode.segments)
        if each.author == "policy"
    ]
