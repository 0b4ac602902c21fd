"""Finds the back end that a recipe names. All but `native` come by entry point, so the core imports none of them."""

from strop.errors import InputError, did_you_mean
from strop.learning.backend import Backend
from strop.learning.fsdp import Fsdp2Backend
from strop.learning.sharding_plan import NATIVE_PLAN
from strop.plugins import PluginRegistry, install_command

_BACKENDS = PluginRegistry("learners", {"native": Fsdp2Backend(NATIVE_PLAN)})


def find_backend(name: str) -> Backend:
    """Return the back end for `learner.use`, or raise an InputError if it is unknown or not installed."""
    if name not in list(_BACKENDS):  # `in` on the mapping itself would import it
        raise InputError(f"learner: there is none called {name!r}. {did_you_mean(name, _BACKENDS)}")
    try:
        backend: Backend = _BACKENDS[name]
    except ImportError as error:
        raise InputError(f"learner: {name} does not import ({error}). Install it: {install_command(name)}") from None
    return backend
