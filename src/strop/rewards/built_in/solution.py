"""Finds the code under test in a reply, and gives it the imports that coding sites supply."""

import re
import textwrap

from strop.rewards.built_in.answers import code_blocks

_DEFINITION = re.compile(r"^[ \t]*(?:async def|def|class) +(\w+)|^(\w+) *= *lambda\b", re.M)
_READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\bopen\(0")
_TYPES = ("Any", "Callable", "Deque", "Dict", "Iterable", "Iterator", "List", "Optional", "Set", "Tuple", "Union")
_LEETCODE_IMPORTS = (
    "import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys; "
    "from bisect import *; from collections import *; from functools import *; from heapq import *; "
    "from itertools import *; from math import ceil, comb, factorial, floor, gcd, inf, isqrt, lcm, log, log2, sqrt"
)


def solution_in(reply: str) -> str:
    """Return the last Python block that does more than show an earlier one's use, or else the whole reply."""
    blocks = [textwrap.dedent(block) for block in code_blocks(reply, "python", "py", "python3") or [reply]]
    while len(blocks) > 1 and _only_shows_use(blocks[-1], "".join(blocks[:-1])):
        blocks.pop()
    return _with_usual_imports(blocks[-1])


def _only_shows_use(block: str, earlier: str) -> bool:
    if _DEFINITION.search(block) or _READS_INPUT.search(block):
        return False
    defined = {"".join(names) for names in _DEFINITION.findall(earlier)}
    used, assigned = set(re.findall(r"\w+", block)), set(re.findall(r"^(\w+) *=", block, re.M))
    is_output = not assigned and not re.search(r"\w\(|\bimport\b", block)
    return bool(defined) and (is_output or bool(defined & (used - assigned)))


def _with_usual_imports(source: str) -> str:
    """Import typing's names, which starter code uses without an import, and for a `Solution` what LeetCode does."""
    imports = []
    if types := [name for name in _TYPES if re.search(rf"\b{name}\b", source)]:
        imports.append(f"from typing import {', '.join(types)}")
    if re.search(r"^class Solution\b", source, re.M):
        imports.append(_LEETCODE_IMPORTS)
    if not imports:
        return source
    futures = list(re.finditer(r"^from __future__ import .*\n", source, re.M))  # Python wants these first
    start = futures[-1].end() if futures else 0
    return f"{source[:start]}{'; '.join(imports)}\n{source[start:]}"
