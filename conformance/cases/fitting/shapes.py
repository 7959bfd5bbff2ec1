"""The shape nearest to a wanted one that an op allows and a method claims.

`where` is any arithmetic, so this is a search: axis by axis, over lengths near the aim and near the condition's own
numbers. A part of the condition that needs an axis which is not yet set restricts nothing.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from conformance.cases.case import Case
from conformance.cases.claims import Method
from conformance.gating import where
from conformance.op import Op
from conformance.op.signature import Param
from conformance.ops import get_op

# How many lengths of one axis are kept, and followed up; and how many are scanned if none of those serves.
_MOST_FOLLOWED, _WIDTH, _SCANNED = 12, 3, 2048
_MOST_SEQUENCES, _MOST_LENGTHS = 64, 100
_FURTHER_KEYS = 70


@dataclass(frozen=True)
class Aim:
    """A length for each axis, or a tuple for one of sequences. Those that stand first are met first.

    Attributes:
        sizes: For lengths that go with an axis's, as keys go with queries: those, or how much longer they are.
        down: A length that is not claimed is rather rounded down than up.
    """

    sizes: Mapping[str, Any]
    down: bool = False


@cache
def axes_of(op: Op) -> dict[str, Param]:
    return {param.name: param for param in op.params if param.from_source and param.kind in ("count", "lengths")}


def nearest_case(method: Method, values: Mapping[str, Any], pattern: str, aim: Aim) -> Case | None:
    """The case with these other `values`, if the method claims any shape for them."""
    search = _Search(method, values, pattern, aim)
    order = [name for name in dict.fromkeys([*aim.sizes, *search.axes]) if name in search.axes]
    orders = [order[start:] + order[:start] for start in range(len(order))] if method.where else []
    for search.scans, axes in [*((False, each) for each in orders or [order]), *((True, each) for each in orders[:1])]:
        if (found := search.extend(dict(values), axes)) is not None:
            return Case(method.op, found, pattern)
    return None


class _Search:
    def __init__(self, method: Method, values: Mapping[str, Any], pattern: str, aim: Aim) -> None:
        self.op, self.method, self.pattern, self.aim = get_op(method.op), method, pattern, aim
        self.axes, self.text, self.scans = axes_of(self.op), method.where or "1", False
        p = self.op.signature(**values)
        self.steps = {name: p.multiple_of(name) for name in self.axes}

    def extend(self, values: dict[str, Any], axes: list[str]) -> dict[str, Any] | None:
        if not axes:
            p = self.op.signature(**values)
            return None if any(self.op.objections(p, self.pattern)) or self.method.refusal(p) else values
        name, *rest = axes
        longer = (values | self._with_followers(values, name, length) for length in self._lengths(values, name))
        for each in itertools.islice((each for each in longer if self._may_hold(each, name)), _WIDTH):
            if (found := self.extend(each, rest)) is not None:
                return found
        return None

    def _with_followers(self, values: Mapping[str, Any], name: str, length: Any) -> dict[str, Any]:
        if not isinstance(length, tuple):
            return {name: length}
        followers = (key for key, value in values.items() if isinstance(value, tuple) and key not in self.axes)
        more = {key: self.aim.sizes.get(key, _FURTHER_KEYS) for key in followers}
        return {name: length} | {
            key: extra if isinstance(extra, tuple) else (length[0] + extra, *length[1:]) for key, extra in more.items()
        }

    def _may_hold(self, values: Mapping[str, Any], name: str) -> bool:
        p = self.op.signature(**values)
        if (self.method.where and not where.holds(self.text, self.op.dimensions(p))) or any(p.rules()):
            return False
        whole = p.changed(**{axis: param.default for axis, param in self.axes.items() if values[axis] is None})
        return all(blamed != name for blamed, _ in self.op.patterns[self.pattern].rules(whole))

    def _lengths(self, values: Mapping[str, Any], name: str) -> Iterator[Any]:
        param, p, step = self.axes[name], self.op.signature(**values), self.steps[name]
        wanted, is_batch = self.aim.sizes.get(name, param.default), param.kind == "lengths"
        if isinstance(wanted, tuple) or wanted == param.least == 0:
            yield wanted
        target = max(*wanted, 1) if isinstance(wanted, tuple) else max(wanted, param.least, 1)
        if not is_batch:
            yield max(target // step, 1) * step if self.aim.down else -(-target // step) * step
        dimensions = self.op.dimensions(p)
        aliases = [alias for alias, meant in p.aliases.items() if meant == name or (is_batch and meant == alias)]
        text, own = where.part_on(self.text, name, *aliases), frozenset([name, *aliases])
        others = tuple((key, dimensions[key]) for key in sorted(where.names(text) - own))
        numbers = frozenset(where.constants(text, dimensions))
        if is_batch:
            counts = sorted(
                {1, 2, *(number + more for number in numbers for more in (0, 1) if number < _MOST_SEQUENCES)}
            )
            lengths = _candidates(target, 1, self.aim.down, numbers)[:_MOST_LENGTHS]
            yield from ((length,) * count for length in lengths for count in counts)
        elif self.scans:
            yield from _claimed(text, own, others, range(step, _SCANNED * step, step))
        else:
            candidates = _candidates(target, step, self.aim.down, numbers)
            yield from (length for length in _claimed(text, own, others, candidates) if length >= param.least)


@lru_cache(maxsize=4096)
def _claimed(
    text: str, own: frozenset[str], others: tuple[tuple[str, int | None], ...], lengths: Sequence[int]
) -> Sequence[int]:
    """The first few `lengths` under which `text` may hold. `own` are their axis's names in it."""
    if not own & where.names(text):
        return lengths
    holding = (length for length in lengths if where.holds(text, dict(others) | dict.fromkeys(own, length)))
    return list(itertools.islice(holding, _MOST_FOLLOWED))


@lru_cache(maxsize=4096)
def _candidates(target: int, step: int, down: bool, numbers: frozenset[int]) -> tuple[int, ...]:
    """The multiples of `step` that the aim and a condition's `numbers` suggest, nearest first."""

    def around(anchor: int, stride: int) -> range:
        return range((anchor // stride - 1) * stride, (anchor // stride + 3) * stride, stride)

    strides = {step, *(math.lcm(step, a, b) for a in numbers for b in numbers), math.lcm(step, *sorted(numbers)[:4])}
    anchors = {*numbers, *(1 << bits for bits in range(41))}
    anchors |= {derived for a in numbers for b in numbers for derived in (a * b, a // b, a + b, a - b)}
    found = {length for anchor in anchors for length in around(anchor, step)}
    found |= {length for anchor in (target, *numbers) for stride in strides for length in around(anchor, stride)}
    found |= {length + rest for stride in strides for length in around(target, stride) for rest in numbers}
    found |= {(target // step + offset) * step for offset in range(-8, 9)}
    valid = (length for length in found if length > 0 and length % step == 0)
    return tuple(
        sorted(valid, key=lambda n: (abs(math.log(n / target)) + 0.7 * (n > target if down else n < target), n))
    )
