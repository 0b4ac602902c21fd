"""`strop init`."""

from pathlib import Path

from strop.errors import InputError

_SCHEMA_FILE = "recipe.schema.json"
"""The starter recipe's first line names it, for editors."""


def init(folder: Path) -> None:
    """Write a starter project: a recipe, data, a tool and a reward."""
    from strop.config.recipe_files import BUILT_IN
    from strop.config.schema import schema_text
    from strop.durable import writing

    files = {path.name: path.read_bytes() for path in sorted((BUILT_IN / "starter").iterdir()) if path.is_file()}
    files[_SCHEMA_FILE] = schema_text().encode()
    taken = [name for name in files if (folder / name).exists()]
    if taken:
        raise InputError(f"{folder} already has {', '.join(taken)}. Choose a new folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    print(f"Wrote {', '.join(files)}. Next:\n  strop check {folder / 'recipe.yaml'}")
