"""Compares LaTeX answers with math-verify, and then exactly, since its tolerances let near misses pass."""

import logging
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

# It warns when its own timeouts are off. Ours kill the worker instead, and are counted.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def same(gold: str, answer: str) -> bool:
    """Return whether two LaTeX texts have exactly the same value. One that does not parse equals nothing."""
    expected, given = _parse(gold), _parse(answer)
    if expected is None or given is None:
        return False
    return bool(verify(expected, given, timeout_seconds=None)) and _exactly(expected, given)


def _parse(text: str) -> Any:
    found = parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _exactly(expected: Any, given: Any) -> bool:
    """Compare without math-verify's rounding and tolerance: 0.333333 is not 1/3, and 2^-99 is not zero."""
    if isinstance(expected, sympy.Expr) and isinstance(given, sympy.Expr) and not expected.is_Matrix:
        expected, given = _rational(expected), _rational(given)
        return bool(expected == given or sympy.simplify(expected - given) == 0 or expected.equals(given))
    if isinstance(expected, sympy.Eq) and isinstance(given, sympy.Eq):
        ratio = sympy.simplify(_rational(expected.lhs - expected.rhs) / _rational(given.lhs - given.rhs))
        return bool(ratio.is_number and ratio.is_nonzero)
    # In sets, intervals, matrices and relations, every value of the one must be in the other.
    expected_values, given_values = _values(expected), _values(given)
    if not all(any(_exactly(wanted, value) for value in given_values) for wanted in expected_values):
        return False
    return all(any(_exactly(wanted, value) for wanted in expected_values) for value in given_values)


def _rational(expression: Any) -> Any:
    """Replace each decimal by the fraction that it spells."""
    exact = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    return expression.xreplace(exact).doit()


def _values(node: Any) -> list[Any]:
    """Return the expressions inside a set, an interval, a matrix or a relation, less bare symbols and infinities."""
    if getattr(node, "is_Matrix", False):
        return list(node)
    if isinstance(node, sympy.Expr):
        return [] if node.is_Symbol or node.is_infinite else [node]
    return [value for part in getattr(node, "args", ()) for value in _values(part)]
