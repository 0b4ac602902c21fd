"""A vision-language model's own processor: the tokens that stand for an image, and the pixels that its tower reads."""

import shutil
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from transformers import AutoProcessor
from transformers.utils.hub import cached_file

from strop.episodes.image_files import opened
from strop.episodes.images import Image, with_patches
from strop.errors import InputError, did_you_mean, shorten
from strop.models.loading import files, hub

_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


def copy_files(path: str, folder: Path) -> None:
    """Copy the processor's files into `folder`, so that a checkpoint or an export takes images as its model does."""
    model, commit = hub.split(files.full_model_of(path))
    for name in _FILES:
        if found := cached_file(model, name, revision=commit, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(found, folder / name)


class Processor:
    """Turns an image, given as a data URL, into its placeholder token ids (`ids`) and its pixel tensors (`pixels`)."""

    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        """`options` go to transformers' `AutoProcessor`."""
        self._path, self._options = files.full_model_of(path), options
        self.token: int = files.load_config(path).image_token_id
        self.ids = lru_cache(256)(self._ids)

    @property
    def is_available(self) -> bool:
        """Whether the model's processor loads. A model that is given only text can do without it."""
        try:
            return bool(self._stock)
        except InputError:
            if self._options:
                raise
            return False

    def _ids(self, url: str) -> list[int]:
        """Return the image's token ids, with whatever the model puts between the tiles of an image."""
        ids = self.process(url)["input_ids"][0].tolist()
        return list(with_patches(ids, [Image(url, self.token, ids.count(self.token))]))

    def pixels(self, url: str) -> dict[str, Any]:
        """Return the arguments of the model's `get_image_features`."""
        return {name: tensor for name, tensor in self.process(url).items() if name.startswith(("pixel_", "image_"))}

    def process(self, url: str) -> Any:
        """Return the output of transformers' processor for this image alone."""
        image, stock = opened(url), self._stock
        try:
            return stock(text=[stock.image_token], images=[[image]], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            raise InputError(f"the model cannot take an image of {image.width} x {image.height}: {error}") from None

    @cached_property
    def _stock(self) -> Any:
        try:
            stock: Any = files.from_pretrained(AutoProcessor, self._path, **self._options)
        except ImportError:
            raise InputError("model: its image processor needs torchvision. Install strop's extra `vision`.") from None
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"model: its image processor does not load. {shorten(str(error), 300)}") from None
        if not hasattr(stock, "image_processor"):
            raise InputError(f"model: {self._path} has no preprocessor_config.json, which says how it takes images")
        known = {*stock.image_processor.valid_kwargs.__annotations__, "image_seq_len"}
        if unknown := self._options.keys() - known:
            name = min(unknown)
            raise InputError(f"model.vision.processor: there is no option {name!r}. {did_you_mean(name, known)}")
        return stock
