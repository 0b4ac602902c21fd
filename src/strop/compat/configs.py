"""Reads YAML files as OmegaConf does, as far as launch and tool configurations need it."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from strop.errors import InputError

_FROM_THE_ENVIRONMENT = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(?:,\s*([^}]*))?\}")


def from_the_environment(text: str) -> str:
    def variable(found: re.Match[str]) -> str:
        if (value := os.environ.get(found[1], found[2])) is None:
            raise InputError(f"{found[0]} needs the environment variable {found[1]}")
        return value if found[1] in os.environ else value.strip().strip("'\"")

    return _FROM_THE_ENVIRONMENT.sub(variable, text)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a mapping of keys")

    def resolved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: resolved(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(resolved, value))
        if not isinstance(value, str):
            return value
        if (text := from_the_environment(value)) == "null" != value:
            return None
        return float(text) if re.fullmatch(r"-?\d+\.?\d*[eE][-+]?\d+", value) else text

    return {key: resolved(each) for key, each in values.items()}
