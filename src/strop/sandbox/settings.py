"""The recipe's `sandbox` section."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from strop.services.http import Url
from strop.settings import LocalPath, OneOrMany, Settings, refuse_unused

_ONLY_FOR = {
    "url": {"sandbox_fusion"},
    "api_key_env": {"sandbox_fusion"},
    "read_only": {"bubblewrap"},
    "preload": {"bubblewrap", "unisolated"},
    "max_processes": {"bubblewrap", "unisolated"},
    "max_disk_mb": {"bubblewrap", "unisolated"},
}


class SandboxSettings(Settings):
    """Where the model's code runs, in tools and in rewards, and under which limits. A bare string is its `use`."""

    short_form: ClassVar[str] = "use"

    use: Literal["bubblewrap", "sandbox_fusion", "unisolated"] = "bubblewrap"
    """`bubblewrap` runs code on this machine with no network and none of your files, and needs `apt install bubblewrap`
    and either user namespaces or root; `sandbox_fusion` runs it on the server at `url`. `unisolated` runs it as you,
    with your files and your network, so use it only in a container or on a machine that you can lose."""
    url: Url | None = None
    """For `sandbox_fusion`, the address of a SandboxFusion server or of `strop tools serve python`."""
    api_key_env: str | None = None
    """For `sandbox_fusion`, the environment variable that holds the server's key, if it wants one."""
    read_only: Annotated[list[LocalPath], OneOrMany] = Field(default_factory=list)
    """For `bubblewrap`, further paths that the code may read. It always sees the system's programs and libraries, and
    strop's own Python with its packages."""
    preload: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """Modules, such as `sympy`, that a local sandbox imports once when it starts, rather than in every call."""
    max_processes: PositiveInt = 64
    """The most processes and threads that a call may have in a local sandbox. One that starts more is stopped."""
    max_disk_mb: PositiveInt = 256
    """The most that a local sandbox's files may take, in MB; a call that writes more is stopped. With `unisolated`,
    the limit holds only for each file alone."""
    max_workspaces: PositiveInt = 256
    """How many episodes may have a workspace at once. Further ones wait."""
    files_field: str | None = "files"
    """The row's field that fills an episode's workspace: a mapping of paths to text, or the path of a folder of up to
    64 MB, which is copied without `.git`. `null` turns that off."""

    @model_validator(mode="after")
    def _check_keys_of_this_sandbox(self) -> Self:
        of_other_sandboxes = {key for key, sandboxes in _ONLY_FOR.items() if self.use not in sandboxes}
        refuse_unused(self.changed() & of_other_sandboxes, f"with `use: {self.use}`")
        if self.use == "sandbox_fusion" and not self.url:
            raise ValueError("sandbox_fusion needs the server's `url`")
        return self
