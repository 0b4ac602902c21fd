"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of checking one part. `absent` is no fault: the part is not installed, or is not for this device."""

    name: str
    status: Literal["ok", "failed", "absent"]
    detail: str = ""
    cure: str = ""
    """What the user can do about it."""
    seconds: float | None = None
