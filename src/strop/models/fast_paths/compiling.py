"""torch.compile as strop uses it: shown as progress, and cached between runs."""

import logging
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from strop.durable import cache_folder

log = logging.getLogger(__name__)

BACKEND: Any = "inductor"
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


@cache
def compiled(function: Callable[..., Any], title: str, any_shape: bool) -> Callable[..., Any]:
    """Return `function` compiled, once for each shape or else for `any_shape`. `title` names it to the user."""
    _keep_programs()
    program = torch.compile(
        function, backend=partial(_announced, title), fullgraph=True, dynamic=None if any_shape else False
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=256):
            return program(*args, **kwargs)

    return call


def _announced(title: str, graph: Any, inputs: Any) -> Any:
    log.info("Compiling %s. Later runs take it from a cache.", title)
    return torch._dynamo.lookup_backend(BACKEND)(graph, inputs)


def _keep_programs() -> None:
    """Point inductor's cache at strop's cache folder, unless the user has chosen one.

    torch's default is a temporary folder, which a restart or a new job empties. torch also writes that default into the
    variable, so the variable being set does not mean that the user set it.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get(_CACHE_VARIABLE, default_cache_dir()) == default_cache_dir():
        os.environ[_CACHE_VARIABLE] = str(cache_folder("compiled"))
