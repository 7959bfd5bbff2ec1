"""Parameters that are given their names, for an op that lists them in `params`."""

from collections.abc import Iterable
from typing import Any

from conformance.op.signature import Param, Signature, params

Params = Signature


def choice(name: str, choices: Iterable[str], default: str | None, *, label: str = "", **rest: Any) -> Param:
    return params.choice(choices, default, label=label, **rest).named(name)


def count(name: str, default: int | None = None, *, least: int = 1, **rest: Any) -> Param:
    return params.count(default, least=least, **rest).named(name)


def dimension(name: str, default: int, *, least: int = 1) -> Param:
    return params.axis(default, least=least).named(name)


def number(name: str, default: float | None = None, **rest: Any) -> Param:
    return params.number(default, **rest).named(name)


def flag(name: str, **rest: Any) -> Param:
    return params.flag(**rest).named(name)
