"""The built-in `zoom`, which shows a part of an image enlarged."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from strop.episodes.episode import Episode
from strop.episodes.image_files import as_url, opened
from strop.episodes.messages import images_of
from strop.sandbox.sandbox import Sandbox
from strop.tools.functions import Functions
from strop.tools.provider import Caller, Context, ToolSettings
from strop.tools.result import Observation
from strop.tools.schema import taking_json
from strop.workers.code import UserCode
from strop.workers.host import Job

_MAX_SIDE = 2048
_MAX_ASPECT = 20
"""Some processors refuse a sliver."""


class ZoomSettings(ToolSettings):
    is_service: ClassVar[bool] = True
    idle_keys: ClassVar[set[str]] = {"in_process", "max_memory_mb"}

    padding: NonNegativeFloat = 0.0
    """Added on each side of the box, as a share of the image."""
    grid: PositiveInt | None = None
    """If the model writes boxes not in pixels but on a grid, as Qwen3-VL does on one of 1000."""
    min_side: PositiveInt = 448
    """A crop is enlarged until its longer side has this many pixels."""


class Zoom(Functions):
    def __init__(self, settings: ZoomSettings, context: Context) -> None:
        super().__init__(settings, UserCode("zoom", partial(zoom, urls=[], settings=settings)))
        if settings.grid:
            for schema in self.schemas.values():
                box = schema["function"]["parameters"]["properties"]["bbox_2d"]
                box["description"] = f"Left, top, right and bottom, each from 0 to {settings.grid}."

    @contextlib.asynccontextmanager
    async def open(self, episode: Episode, workspace: Sandbox | None) -> AsyncIterator[Caller]:
        """Images are numbered as they come: the prompt's, and then its own crops."""
        urls = [url for message in episode.messages for url in images_of(message)]

        async def call(name: str, arguments: dict[str, Any]) -> Observation:
            job = Job(None, (arguments,), partial(taking_json, urls=list(urls)), self._finish)
            async with in_order:
                urls.extend((result := self._observe(await self.pool.call(job))).images)
            return result

        in_order = asyncio.Lock()
        yield call


async def zoom(bbox_2d: list[float], target_image: int = 1, *, urls: list[str], settings: ZoomSettings) -> Observation:
    """Look closer at a part of an image.

    Args:
        bbox_2d: Left, top, right and bottom, in pixels or as fractions up to 1.
        target_image: Which image, counted from 1.
    """
    if not 1 <= target_image <= len(urls):
        return Observation(f"Error: target_image must be from 1 to {len(urls)}", status="error")
    if len(bbox_2d) != 4:
        return Observation("Error: bbox_2d needs four numbers: left, top, right and bottom", status="error")
    return await asyncio.to_thread(_cropped, urls[target_image - 1], bbox_2d, settings)


def _cropped(url: str, box: list[float], settings: ZoomSettings) -> Observation:
    image = opened(url)
    sizes = image.size * 2
    shares = box if max(box) <= 1 else [each / (settings.grid or size) for each, size in zip(box, sizes, strict=True)]
    left, top, right, bottom = shares
    if not (max(left, 0) < min(right, 1) and max(top, 0) < min(bottom, 1)):
        return Observation(f"Error: the box covers none of the image, which is {sizes[0]} x {sizes[1]}", status="error")
    starts = [
        math.floor(max(each - settings.padding, 0) * size) for each, size in zip((left, top), sizes, strict=False)
    ]
    ends = [
        math.ceil(min(each + settings.padding, 1) * size) for each, size in zip((right, bottom), sizes, strict=False)
    ]
    crop = image.crop((starts[0], starts[1], ends[0], ends[1]))
    if max(crop.size) > _MAX_ASPECT * min(crop.size):
        return Observation("Error: the box is too narrow", status="error")
    scale = max(settings.min_side, min(max(crop.size), _MAX_SIDE)) / max(crop.size)
    return Observation(images=[as_url(crop.resize((round(crop.width * scale), round(crop.height * scale))))])
