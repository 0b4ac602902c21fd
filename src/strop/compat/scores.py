"""verl's built-in rules, by `data_source`, quirks included. Arguments have verl's names, since users pass them so."""

import re
import string
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from strop.errors import InputError
from strop.rewards.built_in.math import math

_TAIL = 300
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_LAYOUT = [("\n", ""), ("\\!", ""), ("\\\\", "\\"), ("tfrac", "frac"), ("dfrac", "frac")]
_LAYOUT += [(each, "") for each in ("\\left", "\\right", "^{\\circ}", "^\\circ", "\\$")]
# Minerva's tables (Lewkowycz et al. 2022), in their order.
_WORDING = [("an ", ""), ("a ", ""), (".$", "$"), ("\\$", ""), ("\\ ", ""), (" ", ""), ("mbox", "text")]
_WORDING += [(",\\text{and}", ","), ("\\text{and}", ","), ("\\text{m}", "\\text{}")]
_WORDING += [
    (each, "")
    for each in r"""square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents
    degrees cm gm pounds meters meals edges students childrentickets multiples \text{s} \text{.} \text{}^2 \text{}^3
    \text{} \mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots""".split()  # noqa: SIM905
]


def gsm8k_answer(solution_str: str, method: str = "strict") -> str | None:
    tail = solution_str[-_TAIL:]
    if method == "strict":
        return next((each.replace(",", "") for each in reversed(re.findall(r"#### (-?[\d.,]+)", tail, re.A))), None)
    numbers: list[str] = re.findall(r"-?[\d.,]+", tail, re.A)
    return next((each for each in reversed(numbers) if each != "."), "." if numbers else None)


def gsm8k(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    answer = gsm8k_answer(solution_str, method)
    return 0.0 if answer is None else score if answer == ground_truth else format_score


def math_reward(solution_str: str, ground_truth: Any) -> float:
    _, has_no_braces, rest = solution_str.rpartition("\\boxed ")
    answer = rest.partition("$")[0] if has_no_braces else _last_box(solution_str, "\\boxed")
    if answer is None or not isinstance(ground_truth, str):
        return 0.0
    forms = _as_in_math(answer), _as_in_math(ground_truth)
    return float(answer == ground_truth if None in forms else forms[0] == forms[1])


def math_dapo(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> dict[str, Any]:
    if strict_box_verify:
        answer, gold = _last_box(solution_str[-100:], "\\boxed{"), ground_truth
    else:
        *_, last = "[INVALID]", *re.findall(r"(?i)answer\s*:\s*(.+)", solution_str[-_TAIL:])
        answer, gold = _as_in_minerva(last), _as_in_minerva(str(ground_truth))
    return {"score": 1.0 if answer == gold else -1.0, "acc": answer == gold, "pred": answer}


def search_r1(solution_str: str, ground_truth: Any, format_score: float = 0.0, score: float = 1.0) -> float:
    def bare(text: str) -> list[str]:
        return re.sub(r"\b(an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()

    if not (answers := re.findall(r"(?s)<answer>(.*?)</answer>", solution_str)):
        return 0.0
    targets = ground_truth["target"]
    if bare(answers[-1]) not in map(bare, [targets] if isinstance(targets, str) else targets):
        return format_score
    return score / 4 if max(map(solution_str.count, ("<answer>", "</answer>"))) > 10 else score


def geo3k(predict_str: str, ground_truth: Any, use_boxed: bool = True, format_score: float = 0.1) -> float:
    """Our `math` stands in for mathruler."""
    answer = _last_box(predict_str, "\\boxed{") if use_boxed else predict_str
    is_right = answer is not None and math(f"\\boxed{{{answer}}}", ground_truth)["score"]
    is_tidy = re.match(r"(?s)<think>.*?</think>.*?\\boxed\{.*\}", predict_str)
    return (1 - format_score) * bool(is_right) + format_score * bool(is_tidy)


def _numina(solution_str: str, ground_truth: Any) -> float:
    """Our `math` stands in for PRIME's grader."""
    return float(math(solution_str, ground_truth)["score"])


_RULES: dict[str, Callable[[str, Any], Any]] = {
    "openai/gsm8k": gsm8k,
    "lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500": math_reward,
    "math|math_dapo|math_dapo_reasoning|aime.*": math_dapo,
    "numina_(aops_forum|synthetic_math|amc_aime|synthetic_amc|cn_k12|olympiads)": _numina,
    "hiyouga/geometry3k": geo3k,
    "searchR1_(nq|triviaqa|popqa|hotpotqa|2wikimultihopqa|musique|bamboogle)": search_r1,
}


def rule_for(data_source: Any) -> Callable[[str, Any], Any]:
    if not (rule := next((rule for names, rule in _RULES.items() if re.fullmatch(names, str(data_source))), None)):
        raise InputError(
            f"there is no built-in rule for the data_source {data_source!r}. Give the reward a `function`."
        )
    return rule


def by_data_source(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any) -> Any:
    return rule_for(data_source)(solution_str, ground_truth)


def _last_box(text: str, opening: str) -> str | None:
    _, found, rest = text.rpartition(opening)
    if not found or not (rest := (found + rest).removeprefix("\\boxed")).startswith("{"):
        return None
    depths = accumulate((letter == "{") - (letter == "}") for letter in rest)
    return next((rest[1:end] for end, depth in enumerate(depths) if not depth), None)


BOXES: dict[str, Callable[[str], Any]] = {
    "last_boxed_only_string": lambda text: (
        None if (own := _last_box(text, "\\boxed{")) is None else f"\\boxed{{{own}}}"
    ),
    "remove_boxed": lambda text: text.removeprefix("\\boxed{")[:-1],
}
"""Two helpers that reward files often borrow."""


def _replaced(text: str, pairs: list[tuple[str, str]]) -> str:
    for old, new in pairs:
        text = text.replace(old, new)
    return text


def _as_in_math(text: str) -> str | None:
    """The MATH benchmark's normal form. None where its own code gives up."""
    text, *units = _replaced(text, _LAYOUT).split("\\text{ ")
    text = re.sub(r"(^|[ {])\.", r"\g<1>0.", _replaced(text, [("\\\\%", ""), ("\\%", "")]))
    text = re.sub(r"^[^=]{0,2}=([^=]*)$", r"\1", text)
    if len(units) > 1 or re.search(r"\\sqrt(\\sqrt|$)", text):
        return None
    text = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", "")
    first, *fractions = text.split("\\frac")
    if (short := next((each for each in fractions if len(each) < 2 and each != "{"), None)) == "":
        return None
    if not short:
        braced = (re.sub(r"^([^{])(?:([^{])|(?=\{))", _braced, each) for each in fractions)
        text = "\\frac".join([first, *braced])
    return re.sub(r"^(0|-?[1-9][0-9]*)/(0|-?[1-9][0-9]*)$", r"\\frac{\1}{\2}", "1/2" if text == "0.5" else text)


def _braced(found: re.Match[str]) -> str:
    return "".join(f"{{{each}}}" for each in found.groups() if each)


def _as_in_minerva(text: str) -> str:
    text = re.sub(r"^.*?\$(.*?)\$.*", r"$\1$", _replaced(text.rpartition("=")[2], _WORDING))
    for wrapper in (r"text\{(.*?)", r"textbf\{(.*?)", r"overline\{(.*?)", r"boxed\{(.*)"):
        text = re.sub(rf"\\{wrapper}\}}", r"\1", text)
    text = re.sub(r"sqrt([^{])", r"sqrt{\1}", re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text)).replace("$", "")
    return (bare if (bare := text.replace(",", "")).isdigit() else text).strip()
