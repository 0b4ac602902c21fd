"""Finds the back end that a recipe names. Those of other packages come by entry point, so the core knows none."""

from strop.errors import InputError, did_you_mean
from strop.learning.fsdp import FsdpRank
from strop.learning.rank import Rank
from strop.plugins import WithPlugins

_BACKENDS = WithPlugins("learners", {"native": FsdpRank})


def find_backend(name: str) -> type[Rank]:
    if name not in list(_BACKENDS):
        raise InputError(f"learner: there is none called {name!r}. {did_you_mean(name, _BACKENDS)}")
    try:
        backend: type[Rank] = _BACKENDS[name]
    except ImportError as error:
        raise InputError(f"learner: {name} does not import ({error}). Install it: pip install '.[{name}]'") from None
    return backend
