"""The parameters of a case: the keys of a suite's `grid`, and the words of a case's id."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from conformance.errors import InputError, suggest
from conformance.formats import FLOAT_DTYPES, BlockFormat, spelling_key

# How a case's activations lie in memory, and the claim that each needs.
LAYOUT_CLAIMS = {
    "sliced": "strided", "transposed": "strided", "stepped": "strided", "unaligned": "unaligned",
    "far": "strided", "mixed": "strided", "apart": "strided",
}  # fmt: skip
# What a case's call may follow, each with its words in a diagnosis.
CALL_SEQUENCES = {
    "after_larger": "after a larger call",
    "same_address": "after a call with other values at the same addresses",
    "side_stream": "on a stream that is not the default",
    "graph_replay": "when a captured graph is replayed on new inputs",
}


@dataclass(frozen=True)
class Param:
    """One parameter. A default of None means unset, which leaves it out of ids.

    Attributes:
        label: What stands before the value in an id.
        claimable: A backend can narrow it, as it can the op's plain arguments.
        from_source: A case's own tensors decide it, unless the grid does.
        since: The `api` that brought it; or, for each choice that was added after the first, the one that brought that.
        argument: The kernel is given its value.
        takes: Which block formats of extensions join its choices.
        tries: For a count or a number that is no axis, the values that fitted cases give it where all are claimed.
        most: For an axis that is never long in real use, the greatest length that fitted cases aim at.
        exclusive: A claim on it covers the cases that leave it unset only if it lists None, or False. A method
            that claims it need not name it.
        guessed: `check` works it out from the tensors, unless it is given.
    """

    name: str
    kind: Literal["choice", "count", "number", "flag", "lengths", "text"]
    default: Any = None
    label: str = ""
    choices: tuple[str, ...] = ()
    least: int = 0
    claimable: bool = False
    from_source: bool = False
    since: Mapping[str, float] | int = field(default_factory=dict)
    argument: bool = False
    takes: Callable[[BlockFormat], bool] | None = None
    tries: tuple[float, ...] = ()
    most: int | None = None
    exclusive: bool = False
    guessed: bool = True

    def named(self, name: str) -> Self:
        return replace(self, name=name, label=self.label.replace("{}", name))

    def is_later_than(self, api: int) -> bool:
        return isinstance(self.since, int) and self.since > api

    def known_to(self, api: int) -> tuple[str | None, ...] | None:
        """The values that a backend of that `api` claims without naming them; None if that is all of them."""
        if isinstance(self.since, int):
            return (None,) * self.exclusive if self.since > api else None
        since = self.since
        known = tuple(value for value in self.choices if since.get(value, 1) <= api)
        return known if known != self.choices else None

    def offering(self, fmt: BlockFormat) -> Self:
        """With an extension's format among its choices, if it takes such a one. No `api` claims that unnamed."""
        if self.takes is None or fmt.name in self.choices or not self.takes(fmt):
            return self
        since = dict.fromkeys(self.choices, self.since) if isinstance(self.since, int) else self.since
        return replace(self, choices=(*self.choices, fmt.name), since={**since, fmt.name: math.inf})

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


# These declare the fields of a `Signature`, which gives each its name. To a type checker they are the field's value.


def _field(kind: Any, default: Any, label: str, claimable: bool = False, **rest: Any) -> Any:
    """What can be claimed is an argument too, unless stated otherwise."""
    return Param("", kind, default, label, claimable=claimable, **{"argument": claimable, **rest})


def choice(choices: Iterable[str], default: str | None, *, label: str = "", claimable: bool = True, **rest: Any) -> Any:
    """One of several names."""
    return _field("choice", default, label, claimable, choices=tuple(choices), **rest)


def count(default: int | None = None, *, least: int = 1, label: str = "{}", **rest: Any) -> Any:
    """A whole number, which `where` can test."""
    return _field("count", default, label, least=least, **rest)


def axis(default: int, *, least: int = 1, label: str = "{}", most: int | None = None) -> Any:
    """The length of a named axis."""
    return count(default, least=least, label=label, from_source=True, most=most)


def sequence_lengths(default: tuple[int, ...] | None = None, *, label: str = "{}", **rest: Any) -> Any:
    """A whole number for each sequence of a batch."""
    return _field("lengths", default, label, **rest)


def number(default: float | None = None, **rest: Any) -> Any:
    """A positive real number."""
    return _field("number", default, "{}", **rest)


def flag(**rest: Any) -> Any:
    """True or unset."""
    return _field("flag", None, "{}", **rest)


DTYPE = choice(FLOAT_DTYPES, "float16", argument=False).named("dtype")
STATIC = flag(claimable=True, argument=False, exclusive=True)
OUT_DTYPE = choice(FLOAT_DTYPES, "float16", label="to_").named("out_dtype")

# Every kernel op has these too.
COMMON = (
    choice(LAYOUT_CLAIMS, None, claimable=False).named("layout"),
    count().named("repeat"),
    choice(CALL_SEQUENCES, None, claimable=False).named("call_sequence"),
    flag().named("sampled"),
)
