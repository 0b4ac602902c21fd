"""Where rows come from: a file, a dataset on the hub, or a generator function."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic

from strop.data import files
from strop.data.values import required, without_padding
from strop.errors import InputError, shorten
from strop.settings import DataOrCode, Settings
from strop.workers.code import find, user_traceback

MAX_GENERATED_ROWS = 1_000_000
_ONLY_FOR = {
    "split": "hub dataset",
    "subset": "hub dataset",
    "args": "function",
    "min_reward": "run",
    "max_per_task": "run",
}


class SourceSettings(Settings):
    short_form: ClassVar[str] = "use"

    use: DataOrCode
    weight: pydantic.PositiveFloat | None = None
    split: str | None = None
    subset: str | None = None
    args: dict[str, Any] | None = None
    fields: dict[str, str] | None = None
    """Keeps only these, each under a new name: `{prompt: question}`."""
    min_reward: float | None = None
    max_per_task: pydantic.PositiveInt | None = None

    @property
    def kind(self) -> str:
        if callable(self.use) or (":" in self.use and self.use.rpartition(":")[2].isidentifier()):
            return "function"
        if Path(self.use, "run.json").is_file():
            return "run"
        return "file" if Path(self.use).is_absolute() else "hub dataset"

    @pydantic.model_validator(mode="after")
    def _applicable(self) -> Self:
        for key, kind in _ONLY_FOR.items():
            if getattr(self, key) is not None and self.kind != kind:
                raise ValueError(f"`{key}` is for a {kind}, and this source is a {self.kind}")
        if self.fields and self.kind == "run":
            raise ValueError("`fields` is not for a run")
        return self


def rows(source: SourceSettings, default_split: str) -> files.Rows:
    found = _rows(source, default_split)
    return ((origin, _picked(origin, row, source.fields)) for origin, row in found) if source.fields else found


def read(place: str, subset: str | None = None, split: str = "train") -> Iterator[Any]:
    """For the built-in recipes' data: a dataset on the hub, or a file of its rows."""
    source = SourceSettings(use=place)
    found = rows(source, split) if source.kind == "file" else _from_hub(place, subset, split)
    return (row for _, row in found)


def _picked(origin: str, row: Any, fields: dict[str, str]) -> Any:
    try:
        return {new: required(row, old, "fields") for new, old in fields.items()} if isinstance(row, dict) else row
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _rows(source: SourceSettings, default_split: str) -> files.Rows:
    if source.kind == "function":
        return _generated(source)
    if source.kind == "file":
        return files.read(Path(str(source.use)))
    return _from_hub(str(source.use), source.subset, source.split or default_split)


def _generated(source: SourceSettings) -> files.Rows:
    code = find(source.use, "data")
    try:
        made = list(itertools.islice(code.load()(**source.args or {}), MAX_GENERATED_ROWS + 1))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"data: {code.name} failed:\n{user_traceback(error)}") from None
    if len(made) > MAX_GENERATED_ROWS:
        raise InputError(f"data: {code.name} yields more than {MAX_GENERATED_ROWS:,} rows. It has to end.")
    return _numbered(f"{code.name}()", iter(made))


def _from_hub(name: str, subset: str | None, split: str) -> files.Rows:
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # the library has many kinds, and all mean the same to the user
        raise InputError(
            f"data: {name!r} is no file, nor does it load from the hub. {shorten(str(error), 400)}"
        ) from None
    if isinstance(dataset, datasets.Dataset):
        _keep_images_as_files(dataset.info.features)
    return _numbered(f"{name} {split}", map(without_padding, dataset))


def _keep_images_as_files(feature: Any) -> None:
    """Decoded, they would have to be encoded again, and a damaged one would fail without its row."""
    if type(feature).__name__ == "Image":
        feature.decode = False
    for inner in feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)]):
        _keep_images_as_files(inner)


def _numbered(name: str, values: Iterator[Any]) -> files.Rows:
    return ((f"{name} row {number}", value) for number, value in enumerate(values, 1))
