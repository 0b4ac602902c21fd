"""Rewards a reply for being near the number of words that the task asks for."""

import strop


def word_count(episode: strop.Episode) -> float:
    distance = abs(len(episode.reply.split()) - episode.task["words"])
    return 1 / (1 + distance)
