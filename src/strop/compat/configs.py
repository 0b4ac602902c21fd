"""Reads YAML files as OmegaConf does, as far as verl's launch and tool configurations need it."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from strop.errors import InputError

_ENVIRONMENT_REFERENCE = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(?:,\s*([^}]*))?\}")
_SCIENTIFIC_NUMBER = re.compile(r"-?\d+\.?\d*[eE][-+]?\d+")


def expand_environment(text: str) -> str:
    """Replace each `${oc.env:NAME}` or `${oc.env:NAME,default}` with that environment variable's value."""

    def value_of(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if name in os.environ:
            return os.environ[name]
        if default is None:
            raise InputError(f"{reference[0]} needs the environment variable {name}")
        return default.strip().strip("'\"")

    return _ENVIRONMENT_REFERENCE.sub(value_of, text)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in a YAML file, with its references to environment variables expanded."""
    try:
        values = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a mapping of keys")
    return {key: _resolved(value) for key, value in values.items()}


def _resolved(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _resolved(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item) for item in value]
    if not isinstance(value, str):
        return value
    text = expand_environment(value)
    if text == "null" and value != "null":  # such as the default in `${oc.env:NAME,null}`
        return None
    if _SCIENTIFIC_NUMBER.fullmatch(value):  # OmegaConf reads 1e-6 as a number, and PyYAML as text
        return float(text)
    return text
