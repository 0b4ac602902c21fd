"""The Wikipedia passages that come with HotpotQA's questions, as one corpus."""

from collections.abc import Iterator

from strop.data.sources import read


def passages(source: str = "hotpotqa/hotpot_qa") -> Iterator[dict[str, str]]:
    """Yield each passage of the training and validation sets once, with its title, for the tool `search`."""
    seen = set()
    for split in ("train", "validation"):
        for row in read(source, "distractor", split):
            for title, sentences in zip(row["context"]["title"], row["context"]["sentences"], strict=True):
                if title in seen:
                    continue
                text = "".join(sentences).strip()
                if text:
                    seen.add(title)
                    yield {"title": title, "text": text}
