"""What a vision-language model's decoder reads for the rows of a pass: images' features, and positions."""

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
    """With its connector."""
    return [each for each in network.base_model.children() if each is not network.get_decoder()]


class Vision:
    def __init__(self, network: Any, processor: Processor) -> None:
        self._network, self.processor = network, processor
        self._features = OrderedDict[Image, Tensor]()
        self._places = OrderedDict[Image, Indices]()

    def forget(self) -> None:
        self._features.clear()

    def inputs(self, ids: Tensor, branches: Sequence[Branch], positions: Tensor, recompute: bool) -> dict[str, Any]:
        is_patch = ids < 0
        embedded = self._network.get_input_embeddings()(ids.clamp(min=0))
        inputs = {"position_ids": self._positions(branches).to(ids.device) if self._has_grid else positions[None]}
        if torch.is_grad_enabled() and (trained := self._trained()):
            # Sharded ranks must all have the same gradients, whether or not they have an image.
            embedded = embedded + 0 * sum(each.reshape(-1)[0].to(embedded.dtype) for each in trained)
        if is_patch.any():
            rows = (id for each in branches for id in each.ids[len(each.path) - each.rows : len(each.path)])
            runs = groupby((id for id in rows if isinstance(id, Patch)), lambda patch: patch.image)
            wanted = [(image, [patch.index for patch in run]) for image, run in runs]
            encoded = {image: self._encoded(image, recompute) for image in dict(wanted)}
            features, *deeper = torch.cat([encoded[image][:, own] for image, own in wanted], 1).to(embedded.dtype)
            embedded = embedded.masked_scatter(is_patch[:, None], features)
            if deeper:
                inputs |= {"visual_pos_masks": is_patch[None], "deepstack_visual_embeds": deeper}  # type: ignore[dict-item]
        return inputs | {"inputs_embeds": embedded[None]}

    @property
    def _has_grid(self) -> bool:
        return hasattr(self._network.base_model, "get_rope_index")

    def _trained(self) -> list[Tensor]:
        return [each for part in tower_of(self._network) for each in part.parameters() if each.requires_grad]

    def _encoded(self, image: Image, recompute: bool) -> Tensor:
        if self._trained() and not torch.is_inference_mode_enabled():
            return checkpoint(self._encode, image, use_reentrant=False) if recompute else self._encode(image)
        if image not in self._features:
            self._features[image] = self._encode(image)
            while len(self._features) > 1 and sum(each.nbytes for each in self._features.values()) > _KEPT_BYTES:
                self._features.popitem(last=False)
        self._features.move_to_end(image)
        return self._features[image]

    def _encode(self, image: Image) -> Tensor:
        """Levels by tokens by width. The first level is the embedding. Qwen3-VL adds others to its first layers."""
        device = self._network.get_input_embeddings().weight.device
        pixels = {name: each.to(device) for name, each in self.processor.pixels(image.url).items()}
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
        """Qwen's: time, row and column. Text goes on after an image's largest."""
        parts = []
        for branch in branches:
            length, end = len(branch.path), 0
            positions = np.tile(np.arange(length), (3, 1))
            patches = np.flatnonzero(np.array(branch.ids[:length]) < 0)
            while len(patches := patches[patches >= end]):
                patch = branch.ids[start := patches[0]]
                assert isinstance(patch, Patch)
                places, end = self._places_in(patch.image), start + patch.image.tokens
                positions[:, start:end] = positions[0, start] + places[:, : length - start]
                positions[:, end:] -= patch.image.tokens - places.max() - 1
            parts.append(positions[:, -branch.rows :])
        return torch.from_numpy(np.concatenate(parts, 1))[:, None]

    def _places_in(self, image: Image) -> Indices:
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
