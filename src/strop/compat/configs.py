"""Reads YAML files as OmegaConf does, as far as launch and tool configurations need it."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from strop.errors import InputError

_FROM_THE_ENVIRONMENT = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(?:,\s*([^}]*))?\}")


def read_yaml(path: Path) -> dict[str, Any]:
    def variable(found: re.Match[str]) -> str:
        if (value := os.environ.get(found[1], found[2])) is None:
            raise InputError(f"{path} needs the environment variable {found[1]}")
        return value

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
        return _FROM_THE_ENVIRONMENT.sub(variable, value) if isinstance(value, str) else value

    return {key: resolved(each) for key, each in values.items()}
