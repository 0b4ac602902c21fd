"""verl's built-in reward rules, which a row's `data_source` chooses. They give verl's scores, quirks included.

The arguments have verl's names, since users' reward functions import these rules and pass arguments by name.
"""

import re
import string
from collections.abc import Callable
from typing import Any

from strop.errors import InputError
from strop.rewards.built_in.maths.score import math

_TAIL_CHARS = 300
"""The rules for GSM8K and DAPO look for the answer only in this many characters at the end."""
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_MATH_REPLACEMENTS = [("\n", ""), ("\\!", ""), ("\\\\", "\\"), ("tfrac", "frac"), ("dfrac", "frac")]
_MATH_REPLACEMENTS += [(removed, "") for removed in ("\\left", "\\right", "^{\\circ}", "^\\circ", "\\$")]
# Minerva's tables (Lewkowycz et al. 2022), in their order.
_MINERVA_REPLACEMENTS = [("an ", ""), ("a ", ""), (".$", "$"), ("\\$", ""), ("\\ ", ""), (" ", ""), ("mbox", "text")]
_MINERVA_REPLACEMENTS += [(",\\text{and}", ","), ("\\text{and}", ","), ("\\text{m}", "\\text{}")]
_MINERVA_REPLACEMENTS += [
    (removed, "")
    for removed in r"""square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits
    cents degrees cm gm pounds meters meals edges students childrentickets multiples \text{s} \text{.} \text{}^2
    \text{}^3 \text{} \mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots""".split()  # noqa: SIM905
]


def gsm8k_answer(solution_str: str, method: str = "strict") -> str | None:
    """Return the number after the last `#### `, or with any other method than `strict` the last number."""
    tail = solution_str[-_TAIL_CHARS:]
    if method == "strict":
        marked: list[str] = re.findall(r"#### (-?[\d.,]+)", tail, re.A)
        return marked[-1].replace(",", "") if marked else None
    numbers: list[str] = re.findall(r"-?[\d.,]+", tail, re.A)
    for number in reversed(numbers):
        if number != ".":
            return number
    return "." if numbers else None


def gsm8k(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    """Return `score` for the right number, `format_score` for a wrong one and 0 for none. Numbers compare as text."""
    answer = gsm8k_answer(solution_str, method)
    if answer is None:
        return 0.0
    return score if answer == ground_truth else format_score


def math_reward(solution_str: str, ground_truth: Any) -> float:
    """Return 1 if the boxed answer has the same text as the gold one in the MATH benchmark's normal form, else 0."""
    _, box_without_braces, rest = solution_str.rpartition("\\boxed ")
    answer = rest.partition("$")[0] if box_without_braces else _last_box(solution_str, "\\boxed")
    if answer is None or not isinstance(ground_truth, str):
        return 0.0
    normal_answer = _math_normal_form(answer)
    normal_gold = _math_normal_form(ground_truth)
    if normal_answer is None or normal_gold is None:
        return float(answer == ground_truth)
    return float(normal_answer == normal_gold)


def math_dapo(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> dict[str, Any]:
    """Score the last `Answer:` line, or with `strict_box_verify` the last box, as DAPO does: 1 if right, else -1."""
    if strict_box_verify:
        answer = _last_box(solution_str[-100:], "\\boxed{")
        gold = ground_truth
    else:
        answers = re.findall(r"(?i)answer\s*:\s*(.+)", solution_str[-_TAIL_CHARS:])
        answer = _minerva_normal_form(answers[-1] if answers else "[INVALID]")
        gold = _minerva_normal_form(str(ground_truth))
    is_right = answer == gold
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": answer}


def search_r1(solution_str: str, ground_truth: Any, format_score: float = 0.0, score: float = 1.0) -> float:
    """Score the last `<answer>` by exact match with any target. With more than ten such tags, it earns a quarter."""

    def normal_words(text: str) -> list[str]:
        return re.sub(r"\b(an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()

    answers = re.findall(r"(?s)<answer>(.*?)</answer>", solution_str)
    if not answers:
        return 0.0
    targets = ground_truth["target"]
    if isinstance(targets, str):
        targets = [targets]
    if normal_words(answers[-1]) not in map(normal_words, targets):
        return format_score
    tags = max(solution_str.count("<answer>"), solution_str.count("</answer>"))
    return score / 4 if tags > 10 else score


def geo3k(predict_str: str, ground_truth: Any, use_boxed: bool = True, format_score: float = 0.1) -> float:
    """Score Geometry3K: `format_score` for reasoning followed by a box, and the rest of 1 for the right answer.

    strop's reward `math` decides what is equal, where verl uses mathruler.
    """
    answer = _last_box(predict_str, "\\boxed{") if use_boxed else predict_str
    score = 0.0
    if answer is not None and math(f"\\boxed{{{answer}}}", ground_truth)["score"]:
        score += 1 - format_score
    if re.match(r"(?s)<think>.*?</think>.*?\\boxed\{.*\}", predict_str):
        score += format_score
    return score


def _numina(solution_str: str, ground_truth: Any) -> float:
    """Score NuminaMath with strop's reward `math`, where verl uses PRIME's grader."""
    return float(math(solution_str, ground_truth)["score"])


_RULES: dict[str, Callable[[str, Any], Any]] = {
    "openai/gsm8k": gsm8k,
    "lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500": math_reward,
    "math|math_dapo|math_dapo_reasoning|aime.*": math_dapo,
    "numina_(aops_forum|synthetic_math|amc_aime|synthetic_amc|cn_k12|olympiads)": _numina,
    "hiyouga/geometry3k": geo3k,
    "searchR1_(nq|triviaqa|popqa|hotpotqa|2wikimultihopqa|musique|bamboogle)": search_r1,
}
"""Each rule, under a regular expression for the data sources that it grades."""


def rule_for(data_source: Any) -> Callable[[str, Any], Any]:
    """Return the rule for a data source, or raise an InputError if verl has none."""
    for pattern, rule in _RULES.items():
        if re.fullmatch(pattern, str(data_source)):
            return rule
    raise InputError(f"there is no built-in rule for the data_source {data_source!r}. Give the reward a `function`.")


def by_data_source(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any) -> Any:
    """Score with the data source's rule, as verl's `default_compute_score` does."""
    return rule_for(data_source)(solution_str, ground_truth)


def _last_box(text: str, opening: str) -> str | None:
    """Return what is inside the braces at the last `opening`, or None if there are none or they do not close."""
    _, found, rest = text.rpartition(opening)
    braced = (found + rest).removeprefix("\\boxed")
    if not found or not braced.startswith("{"):
        return None
    depth = 0
    for index, character in enumerate(braced):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if not depth:
            return braced[1:index]
    return None


def _last_boxed_only_string(text: str) -> str | None:
    content = _last_box(text, "\\boxed{")
    return None if content is None else f"\\boxed{{{content}}}"


def _remove_boxed(text: str) -> str:
    return text.removeprefix("\\boxed{")[:-1]


BOX_HELPERS = {"last_boxed_only_string": _last_boxed_only_string, "remove_boxed": _remove_boxed}
"""Two functions that users' reward files often import from verl's rules for mathematics."""


def _replaced(text: str, pairs: list[tuple[str, str]]) -> str:
    for old, new in pairs:
        text = text.replace(old, new)
    return text


def _math_normal_form(text: str) -> str | None:
    """Return an answer in the MATH benchmark's normal form, or None where the benchmark's own code gives up."""
    text, *units = _replaced(text, _MATH_REPLACEMENTS).split("\\text{ ")
    text = _replaced(text, [("\\\\%", ""), ("\\%", "")])
    text = re.sub(r"(^|[ {])\.", r"\g<1>0.", text)  # .5 becomes 0.5
    text = re.sub(r"^[^=]{0,2}=([^=]*)$", r"\1", text)  # x=3 becomes 3
    if len(units) > 1 or re.search(r"\\sqrt(\\sqrt|$)", text):
        return None
    text = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", "")
    start, *fractions = text.split("\\frac")
    too_short = [fraction for fraction in fractions if len(fraction) < 2 and fraction != "{"]
    if not too_short:  # \frac12 becomes \frac{1}{2}
        braced = [re.sub(r"^([^{])(?:([^{])|(?=\{))", _braced, fraction) for fraction in fractions]
        text = "\\frac".join([start, *braced])
    elif too_short[0] == "":
        return None
    if text == "0.5":
        text = "1/2"
    return re.sub(r"^(0|-?[1-9][0-9]*)/(0|-?[1-9][0-9]*)$", r"\\frac{\1}{\2}", text)


def _braced(found: re.Match[str]) -> str:
    return "".join(f"{{{operand}}}" for operand in found.groups() if operand)


def _minerva_normal_form(text: str) -> str:
    """Return an answer in the normal form of Minerva's evaluation, which DAPO uses."""
    text = _replaced(text.rpartition("=")[2], _MINERVA_REPLACEMENTS)
    text = re.sub(r"^.*?\$(.*?)\$.*", r"$\1$", text)  # only the first formula counts
    for wrapper in (r"text\{(.*?)", r"textbf\{(.*?)", r"overline\{(.*?)", r"boxed\{(.*)"):
        text = re.sub(rf"\\{wrapper}\}}", r"\1", text)
    text = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text)
    text = re.sub(r"sqrt([^{])", r"sqrt{\1}", text).replace("$", "")
    without_commas = text.replace(",", "")
    return without_commas if without_commas.isdigit() else text.strip()
