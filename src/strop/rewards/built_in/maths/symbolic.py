"""Parses LaTeX with math-verify's parser, and compares exactly, since its own tolerances let near misses pass."""

import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify
from math_verify.grader import should_treat_as_complex
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational

from strop.rewards.built_in.maths.notation import parsable

# It warns when its own timeouts are off. Ours kill the worker instead, and are counted.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Units and mixed numbers have been dealt with. The parser would take a last variable for a unit.
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)


def same(gold: str, answer: str) -> bool:
    """Return whether two LaTeX texts have exactly the same value. One that cannot be worked with equals nothing."""
    is_real = not should_treat_as_complex(f"{gold} {answer}")
    try:
        return _equal(_parse(gold, is_real), _parse(answer, is_real))
    except MemoryError:
        raise  # the worker counts it, as it does a timeout
    except Exception:  # the parser raises plain Exceptions, and sympy nearly any kind on an odd expression
        return False


def _parse(text: str, is_real: bool) -> Any:
    # Without `is_real`, nothing is assumed of the variables. False would say that they are not real.
    parsed = latex2sympy(parsable(text), None, is_real or None, False, _NORMALIZATION, _CONVERSION)
    return _last_of_a_chain(parsed)


def _last_of_a_chain(node: Any) -> Any:
    """Return `x = 5` for `x = 2 + 3 = 5`. A chain with two different numbers gives two answers, and is refused."""
    links = _entries(node) if isinstance(node, sympy.And) else [node]
    if not all(isinstance(link, sympy.Eq) for link in links):
        return node
    sides = [links[0].lhs, *(link.rhs for link in links)]
    numbers = [side for side in sides if getattr(side, "is_number", False)]
    if not all(_same_value(*pair) for pair in pairwise(numbers)):
        raise ValueError("the sides of an equation differ")
    if len(numbers) == len(sides):
        return sides[-1]
    return sympy.Eq(sides[0], sides[-1], evaluate=False)


def _equal(gold: Any, given: Any) -> bool:
    if isinstance(gold, sympy.Eq) and isinstance(given, sympy.Eq):
        if _is_value(gold.rhs) and _is_value(given.rhs):
            return _same_relation(gold, given)
        return _equal(gold.lhs, given.lhs) and _equal(gold.rhs, given.rhs)
    if isinstance(gold, sympy.Eq) and _is_name(gold.lhs):
        return _equal(gold.rhs, given) or _same_solutions(gold, given)
    if isinstance(given, sympy.Eq):  # the question may have asked for x, or for x + y
        return _equal(gold, given.rhs) or _same_solutions(given, gold)
    if _is_value(gold) and _is_value(given):
        return _same_value(gold, given)
    if isinstance(gold, Relational) and isinstance(given, Relational) and _same_relation(gold, given):
        return True
    if _is_inequality(gold) or _is_inequality(given):
        return _same_inequalities(gold, given)
    return _same_collection(gold, given)


def _is_value(node: Any) -> bool:
    return isinstance(node, sympy.Expr) and not node.is_Matrix


def _is_name(node: Any) -> bool:
    """Whether this is x, f(x), dx/dt or (x, y), which an answer may leave out before its equals sign."""
    if isinstance(node, sympy.Tuple):
        return all(map(_is_name, node))
    return isinstance(node, sympy.Symbol | AppliedUndef | sympy.Derivative)


def _same_solutions(equation: Any, other: Any) -> bool:
    """Compare `x = \\pm 3` with `x = 3, x = -3`."""
    if not (isinstance(equation.rhs, sympy.FiniteSet) and isinstance(other, sympy.FiniteSet)):
        return False
    solutions = [sympy.Eq(equation.lhs, value, evaluate=False) for value in equation.rhs.args]
    return _same_in_any_order(solutions, other.args)


def _same_value(gold: Any, given: Any) -> bool:
    """Compare with no rounding and no tolerance: 0.333333 is not 1/3, and 2^-99 is not zero."""
    gold, given = _evaluated(gold), _evaluated(given)
    if gold.has(sympy.nan, sympy.zoo) or given.has(sympy.nan, sympy.zoo):
        return False
    return bool(gold == given or sympy.simplify(gold - given) == 0 or gold.equals(given))


def _evaluated(expression: Any) -> Any:
    # The parser reads i as a variable, and dx/dt as the derivative of an x that does not depend on t, which is 0.
    names = {symbol: sympy.I for symbol in expression.free_symbols if symbol.name == "i"}
    for derivative in expression.atoms(sympy.Derivative):
        if derivative.expr.is_Symbol:
            names[derivative] = sympy.Symbol(str(derivative))
    return expression.xreplace(names).doit()


def _same_relation(gold: Any, given: Any) -> bool:
    """Whether one equation or inequality is a multiple of the other. For an inequality, the factor's sign counts."""
    gold, given = (side.reversed if side.rel_op in (">", ">=") else side for side in (gold, given))
    if gold.rel_op != given.rel_op:
        return False
    ratio = sympy.simplify(_evaluated(gold.lhs - gold.rhs) / _evaluated(given.lhs - given.rhs))
    is_symmetric = gold.rel_op in ("==", "!=")
    return bool(ratio.is_number and ratio.is_finite and (ratio.is_zero is False if is_symmetric else ratio.is_positive))


def _is_inequality(node: Any) -> bool:
    if isinstance(node, sympy.And | sympy.FiniteSet):
        return all(map(_is_inequality, node.args))
    return isinstance(node, Relational) and not isinstance(node, sympy.Eq)


def _same_inequalities(gold: Any, given: Any) -> bool:
    """Compare the sets that they describe, if they are in one variable."""
    if len(gold.free_symbols | given.free_symbols) != 1:
        return type(gold) is type(given) and not gold.is_Relational and _same_in_any_order(gold.args, given.args)
    return _same_collection(_as_set(gold), _as_set(given))


def _as_set(node: Any) -> Any:
    if not _is_inequality(node):
        return node
    if isinstance(node, sympy.FiniteSet):  # as in "x < 1 or x > 2"
        union = sympy.Union(*map(_as_set, node.args))
        # "x > 1 and x < 2" is parsed in the same way, and as a union would be every number.
        return sympy.Intersection(*map(_as_set, node.args)) if union == sympy.S.Reals else union
    return node.doit().as_set()


def _same_collection(gold: Any, given: Any) -> bool:
    """Compare matrices, points, intervals and sets."""
    if gold.is_Matrix and given.is_Matrix:
        return gold.shape == given.shape and _same_in_order(list(gold), list(given))
    if isinstance(gold, sympy.Interval) and isinstance(given, sympy.Interval):
        same_brackets = (gold.left_open, gold.right_open) == (given.left_open, given.right_open)
        return same_brackets and _same_in_order([gold.start, gold.end], [given.start, given.end])
    if isinstance(gold, sympy.FiniteSet) and not isinstance(given, sympy.Interval | sympy.Tuple):
        return _same_in_any_order(gold.args, given.args if isinstance(given, sympy.FiniteSet) else [given])
    gold_entries, given_entries = _entries(gold), _entries(given)
    if gold_entries and given_entries:  # a point may lack its brackets
        return _same_in_order(gold_entries, given_entries)
    if isinstance(given, sympy.FiniteSet) and _is_value(gold):
        return _same_in_any_order([gold], given.args)
    return bool(verify(gold, given, timeout_seconds=None)) and _same_in_any_order(_values(gold), _values(given))


def _entries(node: Any) -> list[Any]:
    """Return the entries of a point or a list in their written order. The parser reads (1, 2) as an interval."""
    if isinstance(node, sympy.Interval):
        return [node.start, node.end] if node.is_open else []
    return list(node) if isinstance(node, sympy.Tuple) else list(getattr(node, "_unsorted_args", ()))


def _same_in_order(gold: Sequence[Any], given: Sequence[Any]) -> bool:
    return len(gold) == len(given) and all(map(_equal, gold, given))


def _same_in_any_order(gold: Sequence[Any], given: Sequence[Any]) -> bool:
    has_all = all(any(_equal(wanted, entry) for entry in given) for wanted in gold)
    return has_all and all(any(_equal(wanted, entry) for wanted in gold) for entry in given)


def _values(node: Any) -> list[Any]:
    """Return the finite values inside a set, such as the ends of a union's intervals."""
    if _is_value(node):
        return [] if node.is_infinite else [node]
    return [value for part in getattr(node, "args", ()) for value in _values(part)]
