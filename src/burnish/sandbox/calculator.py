"""Arithmetic on a parsed expression. No code is run, and every number is bounded."""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

Number = Fraction | float

_MOST_CHARACTERS, _MOST_DIGITS, _SHOWN_DIGITS = 500, 1000, 12
_TOO_LARGE = f"a number has over {_MOST_DIGITS} digits"
_SIGNS = str.maketrans(
    {"^": "**", "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/", "\N{MINUS SIGN}": "-", "\n": " "}
)
_GROUPED_DIGITS = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![\d,])")
_FOREIGN = re.compile(r"[^\w\s.,+*/%()-]|[\d.](?![eE][+-]?\d)[a-zA-Z]")  # about which the parser would print warnings
_LEADING_ZEROS = re.compile(r"(?<![\w.])0+(?=\d)")


def calculator(expression: str) -> str:
    """Computes an arithmetic expression.

    Args:
        expression: Such as (2 + 3) * 4.5
    """
    if len(text := str(expression)) > _MOST_CHARACTERS:  # a model may pass a bare number
        raise ValueError(f"the expression has over {_MOST_CHARACTERS} characters")
    text = text.translate(_SIGNS).strip().removesuffix("=")
    if not re.search(r"min|max|round|log|gcd", text):  # where a comma parts arguments
        text = _GROUPED_DIGITS.sub(lambda match: match[0].replace(",", ""), text)
    try:
        if _FOREIGN.search(text):
            raise SyntaxError
        return _written(_value(ast.parse(_LEADING_ZEROS.sub("", text), mode="eval").body))
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"cannot read it; use numbers, + - * / // % ** ( ) and {', '.join(_FUNCTIONS)}") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except OverflowError:
        raise ValueError("a number is too large") from None


def _value(node: ast.expr) -> Number:
    value: Any
    match node:
        case ast.Constant(value=int(number) | float(number)) if not isinstance(number, bool):
            value = Fraction(str(number)) if number != math.inf else number  # 0.1 is a tenth
        case ast.Name(id="pi" | "e" as name):
            value = getattr(math, name)
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_value, arguments))
        case _:
            raise SyntaxError
    if isinstance(value, float):
        if not math.isfinite(value):
            raise OverflowError
        return value
    if _digits(Fraction(value)) > _MOST_DIGITS:
        raise ValueError(_TOO_LARGE)
    return Fraction(value)


def _digits(number: Fraction) -> float:
    return math.log10(max(abs(number.numerator), number.denominator))


def _whole(number: Number) -> int:
    if number != int(number):
        raise ValueError(f"{_written(number)} is not a whole number")
    return int(number)


def _power(base: Number, exponent: Number) -> Number:
    """Exact where that is cheap, which is known before it is computed."""
    if isinstance(base, Fraction) and exponent == int(exponent):
        if abs(int(exponent)) * _digits(base) <= _MOST_DIGITS:
            return base ** int(exponent)
        if base.denominator == 1 and exponent > 0:
            raise ValueError(_TOO_LARGE)
    return math.pow(base, exponent)


def _round(number: Number, places: Number = 0) -> Fraction:
    """Halves go away from zero, as at school."""
    scale = Fraction(_power(Fraction(10), Fraction(_whole(places))))
    return (-1 if number < 0 else 1) * math.floor(abs(Fraction(number)) * scale + Fraction(1, 2)) / scale


def _factorial(number: Number) -> int:
    if number > _MOST_DIGITS:
        raise ValueError(_TOO_LARGE)
    return math.factorial(_whole(number))


def _written(number: Number) -> str:
    exact = Fraction(number)
    if isinstance(number, Fraction) and exact.denominator == 1:
        return str(exact)
    whole_digits = len(str(abs(int(exact)))) if isinstance(number, Fraction) else 0
    context = Context(prec=max(_SHOWN_DIGITS, whole_digits + _SHOWN_DIGITS // 2))
    rounded = context.normalize(context.divide(Decimal(exact.numerator), Decimal(exact.denominator)))
    return format(rounded, "f" if -_SHOWN_DIGITS < rounded.adjusted() < context.prec else "e")


_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: _power},
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"abs": abs, "min": min, "max": max, "round": _round, "factorial": _factorial},
    "gcd": lambda *numbers: math.gcd(*map(_whole, numbers)),
    **{name: getattr(math, name) for name in ("sqrt", "floor", "ceil", "exp", "log", "log10", "sin", "cos", "tan")},
}
