"""Axis expressions. They are parsed, and only arithmetic is ever run."""

import ast
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

MAX_LENGTH = 500
MAX_BITS = 256

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def parse(expression: str) -> ast.expr:
    if len(expression) > MAX_LENGTH:
        raise ValueError(f"expected at most {MAX_LENGTH} characters, got {len(expression)}")
    try:
        tree = ast.parse(expression.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"{expression!r} is not an expression: {error.msg}") from None
    for node in ast.walk(tree):
        is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
        if not (is_number or type(node) in (ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, *OPERATORS)):
            raise ValueError(f"expected only axes, numbers and + - * / // % **, got {expression!r}")
    return tree


def names(expression: str) -> list[str]:
    return [node.id for node in ast.walk(parse(expression)) if isinstance(node, ast.Name)]


def resolve(expression: str, axes: Mapping[str, int]) -> int:
    try:
        value = _value(parse(expression), axes)
    except ZeroDivisionError:
        raise ValueError(f"{expression!r} divides by zero") from None
    except OverflowError:
        raise ValueError(f"{expression!r} is too large") from None
    if value.denominator != 1:
        raise ValueError(f"expected {expression!r} to be a whole number, got {float(value):g}")
    return int(value)


def _value(node: ast.expr, axes: Mapping[str, int]) -> Fraction:
    match node:
        case ast.Name(name):
            value = axes[name]
        case ast.UnaryOp(op, operand):
            value = OPERATORS[type(op)](_value(operand, axes))
        case ast.BinOp(left, op, right):
            a, b = _value(left, axes), _value(right, axes)
            if isinstance(op, ast.Pow) and abs(b) > MAX_BITS:
                raise OverflowError
            value = OPERATORS[type(op)](a, b)
        case _:
            value = ast.literal_eval(node)
    if isinstance(value, complex):
        raise ValueError(f"{ast.unparse(node)!r} is not a real number")
    exact = Fraction(value)  # overflows on infinity
    if isinstance(value, float):
        exact = Fraction(str(value))  # 0.1 means a tenth
    if max(abs(exact.numerator), exact.denominator).bit_length() > MAX_BITS:
        raise OverflowError
    return exact
