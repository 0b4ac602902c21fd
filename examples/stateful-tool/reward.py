"""A reward with named parts. Only "score" is trained on. Each other number becomes the metric reward_parts/NAME."""

import re

import strop


def score(episode: strop.Episode) -> dict[str, float]:
    # The tool refuses wrong and repeated items, so each call that succeeded added another item of the list.
    items_added = sum(call.status == "ok" for call in episode.calls)
    added = items_added / len(episode.task["prices"])
    # The reply is the last turn's text, without the tool's output. It must hold the total and no other number.
    right = float(re.findall(r"\d+", episode.reply) == [episode.task["answer"]])
    return {"score": 0.25 * added + 0.75 * right, "added": added, "right": right}
