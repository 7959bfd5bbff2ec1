"""The shape nearest to a wanted one that an op allows and a method claims.

`where` is any arithmetic, so this is a search: axis by axis, over lengths near the aim and near the condition's own
numbers. A part of the condition that needs an axis which is not yet set restricts nothing.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from conformance.cases.case import Case
from conformance.cases.claims import Method
from conformance.gating import where
from conformance.op import Op
from conformance.op.signature import Param
from conformance.ops import get_op

# How many lengths of one axis are followed up, how many are scanned, and how many trials one search may take.
_WIDTH, _SCANNED, _MOST_TRIALS = 3, 2048, 30_000
_FURTHER_KEYS = 70


@dataclass(frozen=True)
class Aim:
    """A length for each axis, or a tuple for one of sequences. Those that stand first are met first.

    Attributes:
        sizes: For lengths that go with an axis's, as keys go with queries, it may give how much longer they are.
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
    orders = [order[start:] + order[:start] for start in range(len(order) if method.where else 1)] or [[]]
    for axes in orders:
        if (found := search.extend(dict(values), axes)) is not None:
            return Case(method.op, found, pattern)
    return None


class _Search:
    def __init__(self, method: Method, values: Mapping[str, Any], pattern: str, aim: Aim) -> None:
        op = get_op(method.op)
        self.steps = {name: op.signature(**values).multiple_of(name) for name in axes_of(op)}
        self.op, self.method, self.pattern, self.aim, self.axes = op, method, pattern, aim, axes_of(op)
        self.text, self.trials = method.where or "1", 0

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
        return {name: length} | {key: (length[0] + extra, *length[1:]) for key, extra in more.items()}

    def _may_hold(self, values: Mapping[str, Any], name: str) -> bool:
        self.trials += 1
        p = self.op.signature(**values)
        if (self.method.where and not where.holds(self.text, self.op.dimensions(p))) or any(p.rules()):
            return False
        whole = p.changed(**{axis: param.default for axis, param in self.axes.items() if values[axis] is None})
        return all(blamed != name for blamed, _ in self.op.patterns[self.pattern].rules(whole))

    def _lengths(self, values: Mapping[str, Any], name: str) -> Iterator[Any]:
        param, p = self.axes[name], self.op.signature(**values)
        wanted, step = self.aim.sizes.get(name, param.default), self.steps[name]
        if isinstance(wanted, tuple) or wanted == param.least == 0:
            yield wanted
        target = max(*wanted, 1) if isinstance(wanted, tuple) else max(wanted, param.least, 1)
        if param.kind == "count":
            yield max(target // step, 1) * step if self.aim.down else -(-target // step) * step
        dimensions, is_batch = self.op.dimensions(p), param.kind == "lengths"
        names = [key for key, size in dimensions.items() if size is None] if is_batch else [name]
        names += [alias for alias, meant in p.aliases.items() if meant == name]
        numbers = frozenset(number for key in names for number in where.constants(self.text, key, dimensions))
        for length in _candidates(target, step, self.aim.down, numbers):
            if self.trials > _MOST_TRIALS:
                return
            if is_batch:
                yield from (
                    (length,) * count for count in sorted({1, 2, *(n + d for n in numbers for d in (0, 1))})[:6]
                )
            elif length >= param.least:
                yield length


@lru_cache(maxsize=1024)
def _candidates(target: int, step: int, down: bool, numbers: frozenset[int]) -> list[int]:
    """Multiples of `step`: first those that the condition's `numbers` suggest, nearest first, and then a scan."""

    def around(anchor: int, stride: int) -> range:
        return range((anchor // stride - 1) * stride, (anchor // stride + 3) * stride, stride)

    def by_distance(lengths: set[int]) -> list[int]:
        valid = (length for length in lengths if length > 0 and length % step == 0)
        return sorted(valid, key=lambda n: (abs(math.log(n / target)) + 0.7 * (n > target if down else n < target), n))

    strides = {step, *(math.lcm(step, a, b) for a in numbers for b in numbers)}
    anchors = {target, *numbers, *(1 << bits for bits in range(41))}
    anchors |= {derived for a in numbers for b in numbers for derived in (a * b, a // b, a + b, a - b)}
    suggested = {length for anchor in anchors for length in around(anchor, step)}
    suggested |= {length for anchor in (target, *numbers) for stride in strides for length in around(anchor, stride)}
    suggested |= {length + rest for stride in strides for length in around(target, stride) for rest in numbers}
    suggested |= {target // step * step + offset * step for offset in range(-8, 9)}
    first = by_distance(suggested)
    return first + (by_distance({step * count for count in range(_SCANNED)} - suggested) if numbers else [])
