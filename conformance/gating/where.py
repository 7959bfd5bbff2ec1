"""The `where` of a claim: integer arithmetic over an op's dimensions, walked and never run as Python."""

import ast
import contextlib
import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

from conformance.errors import InputError, suggest

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv, ast.Mod: operator.mod, ast.BitAnd: operator.and_, ast.Eq: operator.eq,
    ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Not: operator.not_, ast.USub: operator.neg, ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items, ast.Pow: lambda base, power: float(base) ** power,
}  # fmt: skip
_STRUCTURE = (ast.BoolOp, ast.And, ast.Or, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Name, ast.Load, ast.Tuple, ast.List)
_MOST_CHARACTERS, _MOST_CONSTANTS = 400, 24


@lru_cache(maxsize=1024)
def _tree(text: str) -> ast.expr:
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"where {text[:40]!r}... is longer than {_MOST_CHARACTERS} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
        raise InputError(f"where {text!r}: {next(iter(error.args), 'it is nested too deep')}") from None


def check(text: str, dimensions: Collection[str]) -> None:
    """Raise `InputError` unless `text` is a condition on `dimensions`."""
    for node in ast.walk(_tree(text)):
        if isinstance(node, ast.Name) and node.id.lower() not in dimensions:
            raise InputError(f"where {text!r}: there is no dimension {node.id!r}; {suggest(node.id, dimensions)}")
        whole = isinstance(node, ast.Constant) and isinstance(node.value, int)
        if not (whole or isinstance(node, _STRUCTURE) or type(node) in _OPERATORS):
            raise InputError(f"where {text!r}: only whole numbers, dimensions, arithmetic and comparisons are allowed")


def holds(text: str, dimensions: Mapping[str, int | None]) -> bool:
    """Whether the condition holds. A part of it that needs an unset dimension restricts nothing."""
    return _holds(text, tuple((name, dimensions[name]) for name in _names(_tree(text))))


def names(text: str) -> frozenset[str]:
    """The dimensions that a condition names."""
    return _names(_tree(text))


@lru_cache(maxsize=1024)
def part_on(text: str, *dimensions: str) -> str:
    """What a condition demands of these dimensions: its terms that name one, if it is a conjunction."""
    whole = _tree(text)
    terms = whole.values if isinstance(whole, ast.BoolOp) and isinstance(whole.op, ast.And) else [whole]
    own = [term for term in terms if not _names(term).isdisjoint(dimensions)]
    part = ast.unparse(ast.BoolOp(ast.And(), own)) if own else "1"
    return part if len(part) <= _MOST_CHARACTERS else text


def constants(text: str, dimensions: Mapping[str, int | None]) -> list[int]:
    """The positive numbers that a condition compares or computes with, given the dimensions that are set."""
    found = set()
    for node in ast.walk(_tree(text)):
        if isinstance(node, ast.Constant | ast.Name | ast.BinOp) and all(dimensions[each] for each in _names(node)):
            with contextlib.suppress(ArithmeticError, TypeError):
                found.add(int(_value(node, dimensions)))
    return sorted(number for number in found if 0 < number < 1 << 62)[:_MOST_CONSTANTS]


@lru_cache(maxsize=4096)
def _holds(text: str, dimensions: tuple[tuple[str, int | None], ...]) -> bool:
    return _truth(_tree(text), dict(dimensions)) is not False


@lru_cache(maxsize=4096)
def _names(node: ast.expr) -> frozenset[str]:
    return frozenset(part.id.lower() for part in ast.walk(node) if isinstance(part, ast.Name))


def _truth(node: ast.expr, dimensions: Mapping[str, int | None]) -> bool | None:
    if isinstance(node, ast.BoolOp):
        decisive, results = isinstance(node.op, ast.Or), [_truth(value, dimensions) for value in node.values]
        return decisive if decisive in results else None if None in results else not decisive
    if any(dimensions[name] is None for name in _names(node)):
        return None
    try:
        return bool(_value(node, dimensions))
    except (ArithmeticError, TypeError):
        return False


def _value(node: ast.expr, dimensions: Mapping[str, int | None]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return dimensions[name.lower()]
        case ast.Tuple(items) | ast.List(items):
            return {_value(item, dimensions) for item in items}
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_value(operand, dimensions))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_value(left, dimensions), _value(right, dimensions))
        case ast.Compare(left, ops, others):
            values = [_value(part, dimensions) for part in (left, *others)]
            return all(_OPERATORS[type(op)](*pair) for op, *pair in zip(ops, values, values[1:], strict=False))
    return _truth(node, dimensions)
