"""Runs a vision-language model's vision tower, and builds the decoder's inputs: embeddings and positions."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from strop.episodes.images import Image, Patch
from strop.errors import InputError
from strop.models.attention.layout import Branch, Indices
from strop.models.vision.processor import Processor

_KEPT_BYTES = 2**29


def tower_of(network: Any) -> list[nn.Module]:
    """Return the modules of the vision tower and of its connector."""
    return [module for module in network.base_model.children() if module is not network.get_decoder()]


class Vision:
    """Builds the decoder's inputs for a pass that may hold images, and caches the images' features."""

    def __init__(self, network: Any, processor: Processor) -> None:
        self._network, self.processor = network, processor
        self._features = OrderedDict[Image, Tensor]()
        self._places = OrderedDict[Image, Indices]()

    def forget(self) -> None:
        """Drop the cached features, which the tower's earlier weights computed."""
        self._features.clear()

    def inputs(self, ids: Tensor, branches: Sequence[Branch], positions: Tensor, recompute: bool) -> dict[str, Any]:
        """Return the decoder's keyword arguments. In `ids`, a negative id is a patch of an image."""
        is_patch = ids < 0
        embedded = self._network.get_input_embeddings()(ids.clamp(min=0))
        inputs = {"position_ids": self._positions(branches).to(ids.device) if self._has_grid else positions[None]}
        trained = self._trained() if torch.is_grad_enabled() else []
        if trained:
            # Sharded ranks must all have the same gradients, whether or not they have an image.
            embedded = embedded + 0 * sum(weight.reshape(-1)[0].to(embedded.dtype) for weight in trained)
        if is_patch.any():
            rows = (id for branch in branches for id in branch.ids[len(branch.path) - branch.rows : len(branch.path)])
            runs = groupby((id for id in rows if isinstance(id, Patch)), lambda patch: patch.image)
            patches_by_image = [(image, [patch.index for patch in run]) for image, run in runs]
            encoded = {image: self._encoded(image, recompute) for image in dict(patches_by_image)}
            features, *deeper_levels = torch.cat(
                [encoded[image][:, indices] for image, indices in patches_by_image], 1
            ).to(embedded.dtype)
            embedded = embedded.masked_scatter(is_patch[:, None], features)
            if deeper_levels:
                inputs |= {"visual_pos_masks": is_patch[None], "deepstack_visual_embeds": deeper_levels}  # type: ignore[dict-item]
        return inputs | {"inputs_embeds": embedded[None]}

    @property
    def _has_grid(self) -> bool:
        return hasattr(self._network.base_model, "get_rope_index")

    def _trained(self) -> list[Tensor]:
        return [weight for part in tower_of(self._network) for weight in part.parameters() if weight.requires_grad]

    def _encoded(self, image: Image, recompute: bool) -> Tensor:
        """Return the image's features, from the cache unless the tower is being trained."""
        if self._trained() and not torch.is_inference_mode_enabled():
            return checkpoint(self._encode, image, use_reentrant=False) if recompute else self._encode(image)
        if image not in self._features:
            self._features[image] = self._encode(image)
            while len(self._features) > 1 and sum(cached.nbytes for cached in self._features.values()) > _KEPT_BYTES:
                self._features.popitem(last=False)
        self._features.move_to_end(image)
        return self._features[image]

    def _encode(self, image: Image) -> Tensor:
        """Return features of shape [levels, tokens, width].

        The first level is the embedding. Qwen3-VL has more levels, which it adds to its first layers' states.
        """
        device = self._network.get_input_embeddings().weight.device
        pixels = {name: tensor.to(device) for name, tensor in self.processor.pixels(image.url).items()}
        output = self._network.base_model.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat([torch.atleast_2d(part) for part in level]) for level in levels])
        if features.shape[1] != image.tokens:
            raise InputError(
                f"model: an image has {image.tokens} tokens, and the vision tower gives {features.shape[1]}. "
                "The options in `model.vision.processor` must fit together."
            )
        return features

    def _positions(self, branches: Sequence[Branch]) -> Tensor:
        """Return Qwen's M-RoPE positions: time, row and column. Text continues after an image's largest."""
        parts = []
        for branch in branches:
            length = len(branch.path)
            positions = np.tile(np.arange(length), (3, 1))
            patches = np.flatnonzero(np.array(branch.ids[:length]) < 0)
            while len(patches):
                start = patches[0]
                patch = branch.ids[start]
                assert isinstance(patch, Patch)
                places = self._places_in(patch.image)
                end = start + patch.image.tokens
                patches = patches[patches >= end]
                positions[:, start:end] = positions[0, start] + places[:, : length - start]
                positions[:, end:] -= patch.image.tokens - places.max() - 1
            parts.append(positions[:, -branch.rows :])
        return torch.from_numpy(np.concatenate(parts, 1))[:, None]

    def _places_in(self, image: Image) -> Indices:
        """Return the positions of an image's tokens, counted from its first."""
        if image not in self._places:
            grid, ones = self.processor.pixels(image.url)["image_grid_thw"], torch.ones(1, image.tokens).long()
            found = self._network.base_model.get_rope_index(
                input_ids=ones * image.token, mm_token_type_ids=ones, image_grid_thw=grid
            )
            self._places[image] = found[0][:, 0].numpy()
            if len(self._places) > 4096:
                self._places.popitem(last=False)
        self._places.move_to_end(image)
        return self._places[image]
