"""The recipe's `sandbox`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from strop.services.http import Url
from strop.settings import LocalPath, OneOrMany, Settings

_ONLY_FOR = {
    "url": {"sandbox_fusion"},
    "api_key_env": {"sandbox_fusion"},
    "read_only": {"bubblewrap"},
    "preload": {"bubblewrap", "unisolated"},
    "max_processes": {"bubblewrap", "unisolated"},
    "max_disk_mb": {"bubblewrap", "unisolated"},
}


class SandboxSettings(Settings):
    short_form: ClassVar[str] = "use"

    use: Literal["bubblewrap", "sandbox_fusion", "unisolated"] = "bubblewrap"
    url: Url | None = None
    api_key_env: str | None = None
    read_only: Annotated[list[LocalPath], OneOrMany] = Field(default_factory=list)
    preload: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    max_processes: PositiveInt = 64
    max_disk_mb: PositiveInt = 256
    max_workspaces: PositiveInt = 256
    files_field: str | None = "files"

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        for key in sorted(self.changed() & _ONLY_FOR.keys()):
            if self.use not in _ONLY_FOR[key]:
                raise ValueError(f"`{key}` has no effect with `use: {self.use}`")
        if self.use == "sandbox_fusion" and not self.url:
            raise ValueError("sandbox_fusion needs the server's `url`")
        return self
