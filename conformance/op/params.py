"""The parameters of a case: the keys of a suite's `grid`, and the words of a case's id."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

from conformance.errors import InputError, suggest
from conformance.formats.dtypes import FLOAT_DTYPES, spelling_key

Params: TypeAlias = SimpleNamespace

# How a case's activations lie in memory, and the claim that each needs.
LAYOUT_CLAIMS = {"sliced": "strided", "transposed": "strided", "stepped": "strided", "unaligned": "unaligned"}


@dataclass(frozen=True)
class Param:
    """One parameter. A default of None means unset, which leaves it out of ids.

    Attributes:
        label: What stands before the value in an id.
        claimable: A backend can narrow it, as it can the op's plain arguments.
        from_source: A case's own tensors decide it, unless the grid does.
        since: For a choice added after the first `api`, the one that brought it.
    """

    name: str
    kind: Literal["choice", "count", "number", "flag", "lengths", "text"]
    default: Any = None
    label: str = ""
    choices: tuple[str, ...] = ()
    least: int = 0
    claimable: bool = False
    from_source: bool = False
    since: Mapping[str, int] = field(default_factory=dict)

    def parse(self, raw: object) -> Any:
        """The one canonical value for all spellings of `raw`."""
        if raw is None:
            if self.default is None:
                return None
            raise InputError(f"{self.name} needs a value")
        match self.kind:
            case "choice":
                for name in self.choices:
                    if spelling_key(name) == spelling_key(raw):
                        return name
                raise InputError(f"{self.name} cannot be {raw!r}; {suggest(raw, self.choices)}")
            case "count":
                return self._whole(raw)
            case "number":
                return self._number(raw)
            case "flag":
                if not isinstance(raw, bool):
                    raise InputError(f"{self.name} must be true or false, not {raw!r}")
                return raw or None
            case "lengths":
                return tuple(self._whole(item) for item in (raw if isinstance(raw, list | tuple) else [raw]))
        return str(raw)

    def _number(self, raw: object) -> float:
        try:
            number = float(raw) if isinstance(raw, int | float | str) and not isinstance(raw, bool) else math.nan
        except (ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"{self.name} must be a number, not {raw!r}")
        if self.kind == "number" and number <= 0:
            raise InputError(f"{self.name} must be greater than 0, not {raw!r}")
        return number

    def _whole(self, raw: object) -> int:
        number = self._number(raw)
        if not number.is_integer() or number < self.least:
            raise InputError(f"{self.name} must be a whole number, at least {self.least}, not {raw!r}")
        return int(number)

    def word(self, value: Any) -> str:
        """A value's part of a case's id."""
        match self.kind:
            case "flag":
                return self.label
            case "number":
                return self.label + repr(value).removesuffix(".0")
            case "lengths":
                runs = ((length, len(list(run))) for length, run in itertools.groupby(value))
                return self.label + "+".join(f"{n}x{length}" if n > 1 else str(length) for length, n in runs)
        return f"{self.label}{value}"


def choice(name: str, choices: Iterable[str], default: str | None, *, label: str = "", **rest: Any) -> Param:
    """One of several names; claimable unless stated otherwise."""
    return Param(name, "choice", default, label, tuple(choices), **{"claimable": True, **rest})


def count(name: str, default: int | None = None, *, least: int = 1, **rest: Any) -> Param:
    """A whole number, which `where` can test."""
    return Param(name, "count", default, **{"label": name, "least": least, **rest})


def dimension(name: str, default: int, *, least: int = 1) -> Param:
    """A tensor's extent."""
    return count(name, default, least=least, from_source=True)


def number(name: str, default: float | None = None, **rest: Any) -> Param:
    """A positive real number."""
    return Param(name, "number", default, name, **rest)


def flag(name: str, **rest: Any) -> Param:
    """True or unset."""
    return Param(name, "flag", None, name, **rest)


DTYPE = choice("dtype", FLOAT_DTYPES, "float16")
OUT_DTYPE = choice("out_dtype", FLOAT_DTYPES, "float16", label="to_")

# Every kernel op has these too.
COMMON = (choice("layout", LAYOUT_CLAIMS, None, claimable=False), count("repeat"))
