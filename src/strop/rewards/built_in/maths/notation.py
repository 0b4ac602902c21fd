"""Evens out the ways of writing one answer, before it is compared as text or parsed as LaTeX."""

import re
from itertools import accumulate

TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|mbox|math(?:rm|bf|it|sf)|boldsymbol)\s*"
"""The commands that change only the font of what follows them in braces."""

_SIGNS = {
    "\u2212": "-",
    "\u2013": "-",
    "\u00d7": r"\times ",
    "\u00b7": r"\cdot ",
    "\u22c5": r"\cdot ",
    "\u00f7": "/",
    "\u03c0": r"\pi ",
    "\u221e": r"\infty ",
    "\u221a": r"\sqrt ",
    "\u2264": r"\le ",
    "\u2265": r"\ge ",
    "\u2260": r"\ne ",
    "\u2248": r"\approx ",
    "\u00b1": r"\pm ",
    "\u222a": r"\cup ",
    "\u00b0": r"^\circ ",
    "\u00a0": " ",
    "\u2009": r"\,",
    "\u202f": r"\,",
}
_SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207b"
_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
SCALE_WORD = f"(?:{'|'.join(_POWERS_OF_TEN)})"

_REWRITES = [
    # Delimiters, sizes and spacing, which say nothing about the value.
    (r"(?<!\\)\\[()\[\]]|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?|\\displaystyle", ""),
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
    (r"\{,\}", ","),
    (r"(?<!\\)\\[,;:! ]|\\q?quad|~", " "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
    (r"\\sqrt (\d{2,})", r"\\sqrt{\1}"),
    (rf"(?:{TEXT_COMMAND}\{{\s*)percent\s*\}}|\bpercent\b|\\%", "%"),
    (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree\b", r"^\\circ"),
]


def plain_signs(text: str) -> str:
    """Return the text with LaTeX in place of Unicode's mathematical signs."""
    digits = str.maketrans(_SUPERSCRIPTS, "0123456789-")
    text = re.sub(f"[{_SUPERSCRIPTS}]+", lambda raised: f"^{{{raised[0].translate(digits)}}}", text)
    return text.translate(str.maketrans(_SIGNS))


def without_fonts(text: str) -> str:
    """Return the text with `\\text{a}` and its like replaced by what they hold."""
    return re.sub(rf"{TEXT_COMMAND}\{{([^{{}}]*)\}}", r"\1", text)


def tidy(text: str) -> str:
    """Return an answer without decoration: delimiters, currency signs, bold marks, spacing and a closing full stop."""
    text = re.sub(r"\\?\$|[\u20ac\u00a3\u00a5]", "", plain_signs(text))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = " ".join(text.split()).removesuffix(".")
    text = text.removeprefix("**").removesuffix("**").strip().removesuffix(".")
    if _is_one_group(text):  # as in `\boxed{{5}}`, which prompts made with `str.format` teach
        text = text[1:-1].strip()
    if whole := re.fullmatch(rf"{TEXT_COMMAND}\{{([^{{}}]*)\}}", text):
        text = whole[1].strip()
    return re.sub(rf"(?<=\d)\s*(?:{TEXT_COMMAND}\{{\s*)?({SCALE_WORD})\b(?:\s*\}})?", _as_power_of_ten, text)


def _is_one_group(text: str) -> bool:
    """Return whether the text begins with a brace that only its last character closes."""
    depths = list(accumulate(1 if brace == "{" else -1 for brace in re.findall(r"(?<!\\)[{}]", text)))
    return text.startswith("{") and text.endswith("}") and depths.count(0) == 1 and depths[-1] == 0


def _as_power_of_ten(scale: re.Match[str]) -> str:
    power = rf" \times 10^{{{_POWERS_OF_TEN[scale[1]]}}}"
    stays_open = scale[0].count("{") > scale[0].count("}")  # as in `5 \text{ million people}`
    return power + r" \text{" if stays_open else power


def parsable(text: str) -> str:
    """Rewrite what the LaTeX parser would misread. It takes `2 3` for 5, `52_8` for 52 and 0.1 for a float."""
    text = re.sub(r"\s*_\s*", "_", text)
    text = re.sub(r"(?<![a-zA-Z\\])([eE])_(\{[^{}]*\}|\w)", lambda name: f"q_{{{name[1]}{name[2].strip('{}')}}}", text)
    text = re.sub(r"_\{?\s*\\(odot|oplus|infty|star)\s*\}?", r"_{\1}", text)
    text = re.sub(r"(?<![\w.])(\d+)_(?:\{\s*(\d+)\s*\}|(\d+))", lambda n: f"q_{{{n[1]}base{n[2] or n[3]}}}", text)
    if re.fullmatch(r"[^,]*?(?<![\d.])[1-9]\d{0,2}(?:,\d{3})+(?!\d)[^,]*", text) and not re.search(r"[(\[]|\\\{", text):
        text = text.replace(",", "")  # commas between thousands, and not between the entries of a list or an interval
    if re.fullmatch(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?", text):
        text = text.replace(" ", "")
    start = r"(?<![\w.^_])(?<![\^_] )"
    text = re.sub(rf"{start}(\d+) ?\\frac ?\{{ ?(\d+) ?\}} ?\{{ ?(\d+) ?\}}", r"(\1+\\frac{\2}{\3})", text)
    text = re.sub(rf"{start}(\d+) (\d+) ?/ ?(\d+)(?![\d.])", r"(\1+\\frac{\2}{\3})", text)
    text = re.sub(rf"{start}([\d.]*\d) (?=\.?\d)", r"\1, ", text)
    text = re.sub(rf"{start}(\d+\.?\d*|\.\d+)[eE]([-+]?\d+)(?![\w.\\])", r"(\1 \\times 10^{\2})", text)
    text = re.sub(r"(\d*)\.(\d*)\\overline ?\{(\d+)\}", _repeating_as_fraction, text)
    text = re.sub(r"(\d*)\.(\d+)|(\d+)\.(?![.\d])", _decimal_as_fraction, text)
    # The parser adds any two numbers that stand side by side, as in 2(3), even with its mixed numbers turned off.
    factor = rf"{start}\d+(?!\d)|\)|\\frac ?\{{\d+\}} ?\{{\d+\}}"
    return re.sub(rf"({factor}) ?(?=[({{\[]* ?(?:\d|\\frac ?\{{\d))", r"\1 \\cdot ", text)


def _repeating_as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, repeating = decimal.groups()
    numerator = int(whole + fixed + repeating) - int(whole + fixed or "0")
    return rf"(\frac{{{numerator}}}{{{'9' * len(repeating)}{'0' * len(fixed)}}})"


def _decimal_as_fraction(decimal: re.Match[str]) -> str:
    if decimal[3]:
        return decimal[3]
    return rf"(\frac{{{int(decimal[1] + decimal[2])}}}{{1{'0' * len(decimal[2])}}})"
