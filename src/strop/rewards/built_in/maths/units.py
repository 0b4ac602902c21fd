"""Splits an answer into its value and its unit, so that 5 km is 5 and is 5 kilometres, but is not 5 cm."""

import re
from dataclasses import dataclass

from strop.rewards.built_in.maths.notation import TEXT_COMMAND, without_fonts

_SPELLINGS = """
    nm nanometer nanometre | mm millimeter millimetre | cm centimeter centimetre | m meter metre
    | km kilometer kilometre | in inch inches | ft foot feet | yd yard | mi mile | mg milligram | g gram
    | kg kilogram | lb pound | oz ounce | ml milliliter millilitre | l liter litre | gal gallon | ms millisecond
    | s sec second | min minute | h hr hour | day | week | month | yr year | deg degree | rad radian | dollar usd
    | cent | unit | j joule | kj kilojoule | w watt | kw kilowatt | v volt | n newton | k kelvin | hz hertz | ev | pa
    | c celsius | f fahrenheit | mol mole | am | pm"""
_SYMBOLS = {word: group.split()[0] for group in _SPELLINGS.split("|") for word in group.split()}
_COMPOUNDS = {"mph": "mi/h", "kph": "km/h", "a.m": "am", "p.m": "pm"}
_ONE_LETTER = "mgshLJWVNK"
"""The letters that are read as a unit after a number and a space. Any other is a variable."""
_NOT_A_UNIT = re.compile(
    r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|half|halves|third|quarter|(?:four|fif|six|seven|eigh|nin|ten|"
    r"hundred|thousand)th|pi|or|not|plus|minus|times|over|negative|factorial|one|two|three|four|five|six|seven|eight|"
    r"nine|ten|(?:arc)?(?:sin|cos|tan|cot|csc)h?|log|exp|sqrt)s?\b|^(?:squared|cubed|and)\b",
    re.I,
)
_POWER = r"\^\s*(?:-?\d|\{\s*-?\d\s*\})"
_IN_TEXT = rf"(?:{TEXT_COMMAND}\{{(?:[^{{}}\d]|{_POWER})*\}}(?:\s*{_POWER})?|\^\\circ(?:\s*[CF]\b)?)"
_TYPESET_UNIT = re.compile(rf"{_IN_TEXT}(?:\s*(?:/|\\cdot)?\s*{_IN_TEXT})*$")
_PLAIN_UNIT = re.compile(rf"(?<=[\d}}%])\s*[^\W\d_](?:[^\W\d_]|[ /.,!'-]|{_POWER})*$")


@dataclass(frozen=True)
class Quantity:
    """One reading of an answer."""

    value: str
    unit: str | None = None
    """Known units in one spelling, such as `km^1 h^-1`. For other words, it is the first of them."""


def readings(text: str) -> list[Quantity]:
    """Return what a tidied answer can mean. `5 m` is five metres, or five times the variable m."""
    typeset = _TYPESET_UNIT.search(text)
    ending = typeset or _PLAIN_UNIT.search(text)
    if not ending:
        return [Quantity(text)]
    value, words = text[: ending.start()].strip(), _unit_words(ending[0])
    is_constant = words in ("e", "i")  # as in `2 \mathrm{i}`
    if not value or value[-1] in "_^=(,+-" or not words or is_constant or _NOT_A_UNIT.search(words):
        return [Quantity(text)]
    if typeset:
        return [Quantity(value, _canonical(words))]
    if _is_plain_unit(value, ending[0]):
        return [Quantity(value, _canonical(words)), Quantity(text)]
    return [Quantity(text)]


def conflict(first: str | None, second: str | None) -> bool:
    """Return whether two units differ. One that is left out differs from none."""
    return bool(first and second and first != second)


def is_known(word: str) -> bool:
    """Return whether a word is the name or the symbol of a common unit."""
    return _symbol(word) is not None or word.lower() in _COMPOUNDS


def _is_plain_unit(value: str, ending: str) -> bool:
    """Tell words from a product of variables, where nothing but their letters does."""
    first, *others = re.findall(r"[^\W\d_]+", ending)
    is_apart = ending[0] == " "
    if len(first) > 1 and is_known(first):
        return True
    if is_apart and any(len(word) > 2 and re.search("[aeiouy]", word[1:], re.I) for word in (first, *others)):
        return len(first) > 1 and not re.fullmatch("[x-z]+|abc.?", first)
    is_after_a_number = bool(re.search(r"(?<![\^_])\d$|10\^\{?-?\d+\}?$", value))
    is_a_unit = first in _ONE_LETTER or ending.strip().lower() in _COMPOUNDS
    return is_apart and is_after_a_number and is_a_unit


def _unit_words(ending: str) -> str:
    words = ending.replace(r"^\circ", " deg ").replace(r"\cdot", " ")
    return without_fonts(re.sub(r"\^\s*\{\s*(-?\d)\s*\}", r"^\1", words)).strip(" .")


def _symbol(word: str) -> str | None:
    word = word.lower()
    return _SYMBOLS.get(word) or (_SYMBOLS.get(word.removesuffix("s")) if len(word) > 2 else None)


def _canonical(words: str) -> str:
    """Return the known units at the start of the words, with their powers, or else the first word."""
    for compound, parts in _COMPOUNDS.items():
        words = re.sub(rf"\b{re.escape(compound)}\b", parts, words, flags=re.I)
    words = re.sub(r"\b(?:square|sq)\.? (\w+)|(\w+) squared", r"\1\2^2", words, flags=re.I)
    words = re.sub(r"\b(?:cubic|cu)\.? (\w+)|(\w+) cubed", r"\1\2^3", words, flags=re.I)
    words = re.sub(r" (?:per|an?) ", "/", words)
    factors: list[str] = []
    for divides, word, power in re.findall(r"(/?)\s*([^\W\d_]+)\s*(?:\^\s*(-?\d))?", words):
        symbol = _symbol(word)
        if symbol is None or (factors and symbol == "in" and not divides):  # "5 cm in all"
            return " ".join(factors) or word.lower().removesuffix("s")
        factors.append(f"{symbol}^{int(power or 1) * (-1 if divides else 1)}")
    return " ".join(factors).replace("deg^1 ", "") or words  # degrees Celsius are Celsius
