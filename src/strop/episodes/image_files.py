"""Reads images from files, bytes and Pillow objects into data URLs, and decodes those again.

An image travels as a data URL, so that rows, messages and stored episodes stay JSON and need no other file.
"""

import base64
import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strop.errors import InputError, shorten

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 10_000_000
MAX_PIXELS = 40_000_000
_MAX_LOSSLESS_PIXELS = 2_000_000
"""A larger image is encoded as a JPEG. As a PNG, a photograph would be huge, and take seconds."""
_SHOWN_BY_BROWSERS = ["PNG", "JPEG", "GIF", "WEBP"]
_FORMATS = [*_SHOWN_BY_BROWSERS, "BMP", "TIFF"]


def is_pillow_image(value: Any) -> bool:
    """Return whether the value is a Pillow image, without importing Pillow."""
    return type(value).__module__.startswith("PIL.")


def looks_like_an_image(data: bytes) -> bool:
    """Return whether the bytes begin as a file in one of the supported formats does."""
    return data.startswith((b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*"))


def as_url(value: Any, folder: Path | None = Path(), decodes: bool = True) -> str:
    """Return an image as a data URL, or raise an InputError.

    It may be given as a data URL, a file's path or bytes, a Pillow image, or the `{bytes, path}` of Hugging Face's
    datasets. A path is relative to `folder`. If that is None, paths are refused, since a client must not be able to
    have a server read its files. Without `decodes`, damage past a file's header is found only when it is `opened`.
    """
    if isinstance(value, dict):
        candidates = [value.get(key) for key in ("bytes", "url", "image", "path")]
        value = next(filter(None, candidates), value)
    if isinstance(value, str) and value.startswith("data:"):
        return value
    if isinstance(value, str | os.PathLike):
        if folder is None:
            raise InputError("an image must be sent as a data URL")
        return _from_file(os.fspath(value), folder, decodes)
    if isinstance(value, bytes):
        return _from_bytes(value, decodes)
    if not is_pillow_image(value):
        raise InputError(f"{shorten(repr(value), 60)} is not an image")
    file = io.BytesIO()
    with _explaining_errors():
        kind = "JPEG" if value.width * value.height > _MAX_LOSSLESS_PIXELS else "PNG"
        _as_rgb(value).save(file, kind, quality=95)
    return _url(file.getvalue(), kind)


def opened(url: str) -> "Image":
    """Decode a data URL to a Pillow image as a person would see it: in RGB, upright, and on white."""
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InputError(f"an image must be a data URL in base64, not {shorten(url, 60)!r}. strop fetches none.")
    try:
        content = base64.b64decode(data)
    except ValueError:
        raise InputError("an image's data URL is not valid base64") from None
    with _explaining_errors():
        return _as_rgb(_undecoded(content)[0])


def _from_file(name: str, folder: Path, decodes: bool) -> str:
    if name.startswith(("http://", "https://")):
        raise InputError(f"strop does not fetch the image {shorten(name, 100)}. Download it, and give its path.")
    try:
        with (folder / os.path.expanduser(name.removeprefix("file://"))).open("rb") as file:
            return _from_bytes(file.read(MAX_BYTES + 1), decodes)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the image {shorten(name, 100)!r}: {getattr(error, 'strerror', error)}") from None


def _from_bytes(data: bytes, decodes: bool) -> str:
    with _explaining_errors():
        image, kind = _undecoded(data)
        if decodes or kind not in _SHOWN_BY_BROWSERS:
            image = _as_rgb(image)
    return _url(data, kind) if kind in _SHOWN_BY_BROWSERS else as_url(image)


def _url(data: bytes, kind: str) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"


def _undecoded(data: bytes) -> tuple["Image", str]:
    """Read the file's header, and return the image and the name of its format."""
    from PIL import Image

    if len(data) > MAX_BYTES:
        raise InputError(f"the image is larger than {MAX_BYTES // 10**6} MB. Scale it down.")
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    return image, "JPEG" if image.format == "MPO" else str(image.format)  # an MPO is a JPEG with further frames


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    """Silence Pillow's warnings, and turn its errors into InputErrors."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"the image has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise InputError(f"the image is damaged, or is none of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"the image is damaged: {error}") from None


def _as_rgb(image: "Image") -> "Image":
    """Return the image in RGB, upright and on white. Merely dropping alpha would turn a black diagram all black."""
    from PIL import Image, ImageOps

    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"the image is {image.width:,} x {image.height:,}, and must have 1 to {MAX_PIXELS:,} pixels")
    if image.mode in ("I", "F"):
        raise InputError("the image has 32-bit values, which have no agreed brightness. Convert it to 8 bits.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda level: level * (1 / 257))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
