"""The built-in calculator. It walks a syntax tree with exact fractions, and never calls `eval`."""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

_MAX_CHARS = 1000
_MAX_BITS = 4096
_SYMBOLS = str.maketrans({"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "^": "**", "$": "", "\n": " "})


def _power(base: Fraction, exponent: Fraction) -> Fraction | float:
    if abs(exponent) * (_bits(base) - 1) > _MAX_BITS:
        raise OverflowError
    return base ** int(exponent) if exponent.denominator == 1 else math.pow(base, exponent)


def _round(value: Fraction, digits: Fraction = Fraction(0)) -> Fraction:
    """Round halves away from zero, as at school, and not to even as Python does."""
    scale = Fraction(_power(Fraction(10), Fraction(int(digits))))
    return math.floor(abs(value) * scale + Fraction(1, 2)) / scale * (1 if value >= 0 else -1)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "round": _round,
    **{function.__name__: function for function in (abs, min, max)},
    **{name: getattr(math, name) for name in ("sqrt", "floor", "ceil", "log", "log10", "exp", "sin", "cos", "tan")},
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


# The model is shown this function's docstring, so a change to it changes every prompt.
def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression, such as (12 + 3) * 4.5."""
    if len(expression) > _MAX_CHARS:
        raise ValueError(f"the expression is longer than {_MAX_CHARS} characters")
    text = expression.translate(_SYMBOLS).strip().removesuffix("=")
    if not re.search(r"[a-z]\w*\s*\(", text):  # among a function's arguments, a comma is no thousands separator
        text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
    try:
        value = _evaluate(ast.parse(text, mode="eval").body, text)
    except (SyntaxError, TypeError, RecursionError):
        raise ValueError("not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except OverflowError:
        raise ValueError("the number is too large") from None
    if value.denominator == 1:
        return str(value.numerator)
    precision = Context(prec=max(12, len(str(int(value))) + 3))
    quotient = precision.divide(Decimal(value.numerator), Decimal(value.denominator))
    return f"{quotient.normalize(precision):f}"


def _evaluate(node: ast.expr, text: str) -> Fraction:
    """Return the value of a node of `text`. Anything but arithmetic raises a SyntaxError."""
    match node:
        case ast.Constant(value=number) if type(number) is int:
            value: Any = number
        case ast.Constant(value=float()):
            value = Decimal(ast.get_source_segment(text, node) or "")  # as written: 0.1 has no exact float
            if abs(value.adjusted()) > _MAX_BITS:
                raise OverflowError
        case ast.Name(id=name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand, text))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(left, text), _evaluate(right, text))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*(_evaluate(argument, text) for argument in arguments))
        case _:
            raise SyntaxError
    exact = Fraction(value)
    if _bits(exact) > _MAX_BITS:
        raise OverflowError
    return exact


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
