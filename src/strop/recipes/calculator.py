"""Word problems on three-digit numbers: too hard for a small model's own arithmetic, and easy with a calculator."""

import random
from collections.abc import Callable, Iterator
from operator import add, mul, sub

_KINDS: list[tuple[str, Callable[[int, int], int]]] = [
    ("A shop sold {a} {things} on Monday and {b} on Tuesday. How many {things} did it sell in total?", add),
    ("{name} has {a} {things} and gives away {b}. How many {things} are left?", sub),
    ("A shop had {a} {things} and sold {b} of them. How many {things} remain?", sub),
    ("{name} wants {a} {things} and has {b} so far. How many more {things} does {name} need?", sub),
    ("There are {a} boxes with {b} {things} in each. How many {things} are there?", mul),
    ("A factory makes {a} {things} a day. How many {things} does it make in {b} days?", mul),
]
_NAMES = ("Ada", "Ben", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana")
_THINGS = ("apples", "books", "coins", "marbles", "pencils", "stamps", "cards", "buttons")


def problems(count: int, held_out: bool = False) -> Iterator[dict[str, str]]:
    """Yield `count` problems, the same ones every time. No pair of numbers is both trained on and held out."""
    rng = random.Random(held_out)
    pairs = [(a, b) for a in range(100, 1000) for b in range(100, a) if ((a + 3 * b) % 7 == 0) == held_out]
    for index, (a, b) in enumerate(rng.sample(pairs, count)):
        text, operation = _KINDS[index % len(_KINDS)]
        prompt = text.format(a=a, b=b, name=rng.choice(_NAMES), things=rng.choice(_THINGS))
        yield {"prompt": prompt, "answer": str(operation(a, b))}
