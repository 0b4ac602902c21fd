"""Imitates the few shell commands that only handle text, with which launch scripts build names and paths."""

import os
import re

from tree_sitter import Node

from strop.compat.importing.unknowns import why_unknown
from strop.compat.importing.words import unescape


def output_of(node: Node, words: list[str], stdin: str, folder: str, files: dict[str, str]) -> str | None:
    """Return what the command in `words` would print, or None if it is not one of those that are imitated.

    `folder` is the working directory. What the command would write to a file goes into `files`.
    """
    name, *arguments = words
    flags = "".join(word for word in arguments if re.fullmatch("-[a-z]+", word))
    operands = [word for word in arguments if not re.fullmatch("-[a-z]+|--", word)]
    match name, operands:
        case "echo", _:
            text = " ".join(operands)
            if "e" in flags:
                text = unescape(text)
            return text if "n" in flags else text + "\n"
        case "printf", ["%s", text]:
            return text
        case "pwd", []:
            return folder
        case "dirname", [path]:
            return os.path.dirname(path) or "."
        case "basename", [path, *suffix]:
            return os.path.basename(path.rstrip("/")).removesuffix("".join(suffix))
        case "realpath" | "readlink", [path]:
            return os.path.normpath(os.path.join(folder, path))
        case "mktemp", _:
            return f"/temporary-{node.start_byte}"
        case "tee", _:
            files.update(dict.fromkeys(operands, stdin))
            return stdin
        case "tr", ["[:upper:]", "[:lower:]"] if not why_unknown(stdin):
            return stdin.lower()
        case "tr", [old, new] if len(old) == len(new) == 1 and not flags and not why_unknown(stdin):
            return stdin.replace(old, new)
    return None
