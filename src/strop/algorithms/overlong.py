"""DAPO's soft penalty for length."""

from strop.episodes.episode import Episode


def overrun(episode: Episode, max_tokens_per_turn: int, max_context_tokens: int, share: float) -> float:
    """From 0 to 1: how far it went into the last `share` of a turn's limit, or of the room after its prompt."""
    if not (turns := list(episode.turns_in_context())):
        return 0.0
    prompt = len(turns[0][0]) - len(turns[0][1].ids)
    used = max(
        max(len(turn.ids) / max_tokens_per_turn, (len(ids) - prompt) / (max_context_tokens - prompt))
        for ids, turn in turns
    )
    return 1.0 if episode.stop_reason == "max_context" else min(max(1 - (1 - used) / share, 0.0), 1.0)
