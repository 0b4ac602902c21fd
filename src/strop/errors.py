"""The failures that strop explains in words. Any other exception is a bug, and shows its traceback."""

import difflib
import re
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in the recipe, the data or the command line. The command exits with status 2."""


class RunError(RuntimeError):
    """A failure after which the run cannot go on. The command exits with status 1."""


class RewardError(RunError):
    """A bug in the user's reward function. It stops the run, rather than count as a reward of zero."""


class Diverged(RunError):
    """Training has diverged: the weights give outputs that are not finite."""


class LearnerLost(RunError):
    """One of the learner's processes has died. The run can go on from its last checkpoint."""


class Outage(Exception):
    """Raise this in a tool, a reward or an agent when a service that it needs is down.

    An outage is not the policy's fault, so it must not count as a low reward. The episode gets no reward and the
    stop reason `outage`, and stays out of its group's baseline and out of the loss. The message is stored in
    `episode.notes["outage"]`. A share of outages above `rollout.max_outage_share` stops the run.

    A `ConnectionError` has the same effect, also where an HTTP client has wrapped it in an exception of its own.

    ```python
    def weather(city: str) -> str:
        response = requests.get(URL, params={"city": city}, timeout=10)
        if response.status_code >= 500:
            raise strop.Outage(f"the weather service answered {response.status_code}")
        return response.text
    ```
    """


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known name, or else lists all of them."""
    names = sorted(known)
    in_another_case = [candidate for candidate in names if candidate.lower() == name.lower()]
    abbreviated = [
        candidate for candidate in names if candidate.count("_") == 1 and name.lower() == _initials(candidate)
    ]
    # A slip of the fingers rarely changes the first letter. `steps` is near to `eps`, and has nothing to do with it.
    similar = [
        near for near in difflib.get_close_matches(name, names, cutoff=0.7) if _may_be_meant(name.lower(), near.lower())
    ]
    close = in_another_case or abbreviated or similar
    return f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(names) or 'none'}."


def _initials(name: str) -> str:
    """Return `lr` for `learning_rate`."""
    return "".join(word[:1] for word in name.lower().split("_"))


def _may_be_meant(written: str, name: str) -> bool:
    shares_a_word = set(re.split(r"[\W_]", written)) & set(re.split(r"[\W_]", name))
    is_one_slip = name[1:] in (written, written[1:]) or written[1:] == name or sorted(written) == sorted(name)
    return written[:1] == name[:1] or bool(shares_a_word) or is_one_slip


def shorten(text: str, limit: int = 200) -> str:
    """Cut text to `limit` characters for a message, and add its full length if it was longer."""
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text):,} characters)"
