"""Lets a key of a recipe section keep the spelling under which it was released, beside its documented one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pydantic

from strop.settings import Settings


class SettingsWithOldSpellings(Settings):
    """A section that takes a key's old spelling wherever it takes the key: in input, and as an attribute.

    Its fields, and so all that it writes, have the documented spellings.
    """

    old_spellings: ClassVar[dict[str, str]] = {}
    """From each old spelling to the documented one."""

    @classmethod
    def respelled(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values under their documented spellings, or raise a ValueError if two spellings disagree."""
        for old, new in cls.old_spellings.items():
            if old in values and new in values and values[old] != values[new]:
                raise ValueError(
                    f"`{old}` is another spelling of `{new}`, and they are set to {values[old]!r} and "
                    f"{values[new]!r}. Keep one of them."
                )
        return {cls.old_spellings.get(key, key): value for key, value in values.items()}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _respell(cls, value: Any) -> Any:
        return cls.respelled(value) if isinstance(value, dict) else value

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        # pydantic does not validate an update, so it would store an old spelling where nothing reads it.
        return super().model_copy(update=self.respelled(update or {}), deep=deep)

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name in self.old_spellings:
                return getattr(self, self.old_spellings[name])
            return super().__getattr__(name)

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(self.old_spellings.get(name, name), value)
