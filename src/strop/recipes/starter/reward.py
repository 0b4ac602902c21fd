"""A reward returns a number, or a dict with "score" and other parts that are reported beside it."""

import re

import strop


def score(episode: strop.Episode) -> dict[str, float]:
    right = re.findall(r"\d+", episode.reply) == [episode.task["answer"]]
    finished = episode.stop_reason == "finished"
    return {"score": float(right and finished), "right": float(right)}
