"""Chooses the fast paths that suit a model on its device. Each must still pass a trial before it is used."""

import logging
from typing import TYPE_CHECKING

import torch

from strop.models.fast_paths import cpu_kernels
from strop.models.fast_paths.linear import has_cpu_products
from strop.models.fast_paths.switches import ON_GPU, FastPath
from strop.models.memory.cards import Card

if TYPE_CHECKING:
    from strop.models.model import Model

log = logging.getLogger(__name__)


def suitable_paths(model: "Model", card: Card, is_sharded: bool) -> frozenset[FastPath]:
    """Return the fast paths that cover the model's architecture and dtype, and that this machine can run."""
    paths: list[FastPath] = []
    if card.is_recent_gpu and model.fits_kernels:
        paths += ON_GPU
    elif card.is_recent_gpu and model.is_tree:
        kind = model.network.config.model_type
        log.info("This %s model shares tokens, but the GPU's own kernels do not cover it.", kind)
    if card.is_cpu and model.dtype == torch.float32 and not is_sharded:
        if has_cpu_products():
            paths.append("cpu_products")
        if cpu_kernels.has_compiler():
            paths.append("cpu_kernels")
    return frozenset(paths)
