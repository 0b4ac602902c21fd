"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """What became of one part. `absent` is no fault: the part is not installed, or is not for this device."""

    name: str
    status: Literal["ok", "failed", "absent"]
    detail: str = ""
    cure: str = ""
    seconds: float | None = None
