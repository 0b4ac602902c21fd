"""Follows a bash script on paper: it notes each command with its arguments, and runs none."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tree_sitter import Node

from strop.compat.importing import syntax
from strop.compat.importing.conditions import Status, holds
from strop.compat.importing.words import Words, as_if_empty, escapes, text_of, unknown, why_unknown
from strop.errors import InputError, shorten

_MAX_STEPS = 20_000
_OF_AN_ENVIRONMENT = re.compile(r"activate|conda|bashrc|profile|set_?env")
_SUCCEED = {"mkdir", "source", "conda", "ray", "set", "ulimit", "pip", "sleep"}
"""So that what follows them after `&&` is followed."""


@dataclass(frozen=True)
class Command:
    words: list[str]
    line: int
    doubt: str | None
    """Why it is not known whether it is reached."""


class _Exit(Exception):
    pass


class _Return(Exception):
    pass


class Script:
    def __init__(self, path: Path, arguments: Sequence[str]) -> None:
        self.commands: list[Command] = []
        self.files: dict[str, str] = {}
        """What it would have written."""
        self.folder, self.exit_line = os.getcwd(), 0
        self._variables = {name: [value] for name, value in os.environ.items()}
        self._variables |= {"0": [str(path)], "BASH_SOURCE": [str(path)], "@": list(arguments), "PWD": [self.folder]}
        self._words, self._functions = Words(self._variables, self._output_of), dict[str, Node]()
        self._doubt: str | None = None
        self._output = self._input = ""
        self._steps = 0
        try:
            with contextlib.suppress(_Exit, _Return):
                self._run(syntax.read(path))
        except RecursionError:
            raise InputError(f"{path.name}: it calls itself without end") from None

    def _run(self, node: Node) -> Status:
        if (steps := self._steps + 1) > _MAX_STEPS:
            raise InputError(f"line {node.start_point.row + 1}: the script goes on for too long")
        self._steps, parts = steps, [each for each in node.named_children if each.type != "comment"]
        match node.type:
            case "variable_assignment":
                self._assign(node)
            case "command":
                return self._command(node, [])
            case "test_command":
                return holds(parts[0], self._words) if len(parts) == 1 else None
            case "subshell":
                self._output += self._output_of(node)
                return None
            case "compound_statement" if node.children[0].type == "((":
                self._spoil(node)
                return None if why_unknown(value := self._words.arithmetic(node)) else value != "0"
            case "negated_command":
                return None if (status := self._run(parts[0])) is None else not status
            case "list":
                return self._either(node.children[1].type == "&&", *parts)
            case "pipeline":
                self._pipe(parts)
                return None
            case "redirected_statement":
                return self._redirected(parts)
            case "if_statement" | "elif_clause":
                self._if(node.children[1:])
            case "case_statement":
                self._case(self._words.whole(parts[0]), parts[1:])
            case "for_statement":
                words = self._words.split(parts[1:-1]) if len(parts) > 2 else self._variables["@"]
                for word in words:
                    self._set(text_of(parts[0]), [word])
                    self._run(parts[-1])
            case "while_statement" | "c_style_for_statement":
                if node.type[0] == "c" or node.children[0].type == "until" or self._run(parts[0]) is not False:
                    with self._in_doubt(node):
                        self._run(parts[-1])
            case "function_definition":
                self._functions[text_of(parts[0])] = parts[-1]
            case "unset_command":
                for name in parts:
                    self._variables.pop(text_of(name), None)
            case _:
                return [True, *map(self._run, parts)][-1]
        return True

    def _set(self, name: str, values: list[str]) -> None:
        is_certain = not self._doubt or values == self._variables.get(name)
        self._variables[name] = values if is_certain else [str(self._doubt)]

    def _assign(self, node: Node) -> None:
        name, value = text_of(node.children[0]), node.child_by_field_name("value")
        before = self._variables.get(name, []) if node.children[1].type == "+=" else []
        if "[" in name:
            self._set(name.partition("[")[0], [unknown(node, "an element of an array is assigned")])
        elif value and value.type == "array":
            self._set(name, before + self._words.split(value.named_children))
        else:
            self._set(name, ["".join(before[:1]) + self._words.whole(value)])

    @contextlib.contextmanager
    def _in_doubt(self, node: Node) -> Iterator[None]:
        """For what may or may not run. What it assigns is then unknown."""
        condition = shorten(text_of(node).partition("\n")[0], 60)
        before, self._doubt = self._doubt, self._doubt or unknown(node, f"it depends on `{condition}`")
        try:
            with contextlib.suppress(_Exit, _Return):
                yield
        finally:
            self._doubt = before

    def _either(self, needs_both: bool, first: Node, second: Node) -> Status:
        if (status := self._run(first)) is not None:
            return self._run(second) if status == needs_both else status
        with self._in_doubt(first):
            return (not needs_both) if self._run(second) == (not needs_both) else None
        return None

    def _if(self, parts: list[Node]) -> None:
        then = next(number for number, each in enumerate(parts) if each.type == "then")
        status = [self._run(each) for each in parts[:then] if each.is_named][-1]
        others = [each for each in parts if each.type in ("elif_clause", "else_clause")]
        body = [each for each in parts[then:] if each.is_named and each not in others]
        for is_taken in (True, False) if status is None else (status,):
            with self._in_doubt(parts[0].parent or parts[0]) if status is None else contextlib.nullcontext():
                if is_taken:
                    list(map(self._run, body))
                elif others and others[0].type == "elif_clause":
                    self._if([*others[0].children[1:], *others[1:]])
                else:
                    list(map(self._run, others))

    def _case(self, value: str, items: list[Node]) -> None:
        for item in items:
            patterns = item.children_by_field_name("value")
            body = [each for each in item.named_children if each not in patterns]
            if why_unknown(value := as_if_empty(value)):
                with self._in_doubt(item.parent or item):
                    list(map(self._run, body))
            elif any(fnmatch.fnmatchcase(value, self._words.whole(each)) for each in patterns):
                list(map(self._run, body))
                return

    def _captured(self, nodes: Sequence[Node]) -> str:
        before, self._output = self._output, ""
        try:
            list(map(self._run, nodes))
            return self._output
        finally:
            self._output = before

    def _output_of(self, node: Node) -> str:
        """Of a subshell, which changes nothing outside it."""
        folder, variables = self.folder, dict(self._variables)
        try:
            return self._captured(node.named_children)
        except _Exit:
            return ""
        finally:
            self.folder = folder
            self._variables.clear()
            self._variables.update(variables)

    @contextlib.contextmanager
    def _restoring(self, names: Sequence[str]) -> Iterator[None]:
        before = {name: self._variables[name] for name in names if name in self._variables}
        try:
            yield
        finally:
            for name in names:
                self._variables.pop(name, None)
            self._variables.update(before)

    def _spoil(self, node: Node) -> None:
        """Arithmetic that assigns is not followed."""
        for name in re.findall(r"(\w+)\s*(?:[-+*/%]?=(?!=)|\+\+|--)", text_of(node)):
            self._set(name, [unknown(node, f"`{shorten(text_of(node), 60)}` is not understood")])

    def _pipe(self, parts: list[Node]) -> None:
        for part in parts:
            self._input = self._captured([part])
        self._output, self._input = self._output + self._input, ""

    def _redirected(self, parts: list[Node]) -> Status:
        body, *redirects = parts
        files = [each for each in redirects if each.type == "file_redirect"]
        # The parser takes the arguments that follow a redirection for more of its file name.
        more = [word for each in files for word in each.children_by_field_name("destination")[1:]]
        before, self._output = self._output, ""
        status = self._command(body, more) if body.type == "command" else self._run(body)
        written, self._output = self._output, before
        targets = [each for each in files if re.match(r"1?>(?!&)|&>", text_of(each))]
        for target in targets:
            name = self._words.whole(target.child_by_field_name("destination"))
            self.files[name] = self.files.get(name, "") * (">>" in text_of(target)) + written
        self._output += "" if targets else written
        return status

    def _command(self, node: Node, more: list[Node]) -> Status:
        parts = [each for each in node.named_children if not each.type.endswith(("_assignment", "_redirect"))]
        name, *given = words = self._words.split([*parts, *more]) or [":"]
        match name:
            case _ if name in self._functions:
                body = self._functions[name]
                with self._restoring(["@", *re.findall(r"\b(?:local|declare)\s+(?:-\w+\s+)*(\w+)", text_of(body))]):
                    self._variables["@"] = given
                    with contextlib.suppress(_Return):
                        return self._run(body)
                return None
            case _ if "import torch_npu" in given:  # how scripts tell an NPU from a GPU
                return False
            case "let":
                self._spoil(node)
            case "exit":
                self.exit_line = 0 if self._doubt else node.start_point.row + 1
                raise _Exit
            case "return":
                raise _Return
            case "true" | "false" | ":":
                return name != "false"
            case "shift":
                self._set("@", self._variables["@"][int(given[0]) if given and given[0].isdecimal() else 1 :])
            case "cd" if given and not self._doubt:
                self.folder = os.path.normpath(os.path.join(self.folder, given[-1]))
                self._variables["PWD"] = [self.folder]
            case "source" | "." if given and not _OF_AN_ENVIRONMENT.search(given[0]):
                if why := why_unknown(given[0]):
                    raise InputError(why)
                with contextlib.suppress(_Return):
                    self._run(syntax.read(Path(self.folder, given[0])))
            case "read":
                for each in filter(str.isidentifier, given):
                    self._set(each, [unknown(node, f"${each} is read")])
            case "eval":
                raise InputError(f"line {node.start_point.row + 1}: `eval` is not understood")
            case _ if (output := self._printed(node, name, given)) is not None:
                self._output += self._doubt or output
            case _:
                self.commands.append(Command(words, node.start_point.row + 1, self._doubt and why_unknown(self._doubt)))
                self._output += unknown(node, f"only running `{shorten(text_of(node), 60)}` would tell")
                return name in _SUCCEED or None
        return True

    def _printed(self, node: Node, name: str, given: list[str]) -> str | None:
        """What one of the few commands that only handle text would print."""
        flags = "".join(each for each in given if re.fullmatch("-[a-z]+", each))
        plain = [each for each in given if not re.fullmatch("-[a-z]+|--", each)]
        match name, plain:
            case "echo", _:
                return (escapes if "e" in flags else str)(" ".join(plain)) + "\n" * ("n" not in flags)
            case "printf", ["%s", text]:
                return text
            case "pwd", []:
                return self.folder
            case "dirname", [path]:
                return os.path.dirname(path) or "."
            case "basename", [path, *suffix]:
                return os.path.basename(path.rstrip("/")).removesuffix("".join(suffix))
            case "realpath" | "readlink", [path]:
                return os.path.normpath(os.path.join(self.folder, path))
            case "mktemp", _:
                return f"/temporary-{node.start_byte}"
            case "tee", _:
                self.files |= dict.fromkeys(plain, self._input)
                return self._input
            case "tr", ["[:upper:]", "[:lower:]"] if not why_unknown(self._input):
                return self._input.lower()
            case "tr", [old, new] if len(old) == len(new) == 1 and not flags and not why_unknown(self._input):
                return self._input.replace(old, new)
        return None
