"""Parts that come with a package's entry points, so that the core can offer them without importing them."""

import functools
from collections.abc import Iterator, Mapping
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, version
from typing import Any


def version_of(package: str) -> str | None:
    """None if it is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return None


@functools.cache
def _entry_points(group: str) -> dict[str, EntryPoint]:
    return {each.name: each for each in entry_points(group=f"strop.{group}")}


class WithPlugins(Mapping[str, Any]):
    """A table of built-in parts, and those of the entry point group `strop.GROUP`. Each is loaded when it is used."""

    def __init__(self, group: str, built_in: Mapping[str, Any]) -> None:
        self._group, self._built_in = group, built_in

    def __getitem__(self, name: str) -> Any:
        return self._built_in[name] if name in self._built_in else _entry_points(self._group)[name].load()

    def __iter__(self) -> Iterator[str]:
        return iter([*self._built_in, *_entry_points(self._group)])

    def __len__(self) -> int:
        return len(self._built_in) + len(_entry_points(self._group))
