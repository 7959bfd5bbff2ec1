"""What separates a method's failing cases from its passing ones, confirmed by cases that differ in one thing."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from conformance.cases import Case
from conformance.cases.fitting import axes_of
from conformance.cases.fitting.costs import cost

_INPUT = "the input"
_INCIDENTAL = ("sampled", "repeat")
_TILES = tuple(1 << bits for bits in range(1, 13))
_MOST_CONDITIONS, _MOST_VALUES, _MOST_ROUNDS, _SCANNED = 3, 4, 12, 512
# The chance that all failures meet a condition by luck, under which it stands without a confirmation.
_CHANCE = 1e-3

Facts = dict[str, Any]


def facts_of(case: Case) -> Facts:
    op, p = case.op, case.params
    sizes = {name: size for name, size in op.dimensions(p).items() if p.aliases.get(name, name) == name}
    values = {name: bool(value) or None if isinstance(value, tuple) else value for name, value in case.values.items()}
    return {name: value for name, value in (values | sizes).items() if name not in _INCIDENTAL} | {_INPUT: case.pattern}


@dataclass(frozen=True)
class Condition:
    """`name` is among some values, above or below one, or `ragged` or `whole` under a tile or another parameter."""

    name: str
    kind: Literal["among", "above", "below", "ragged", "whole"]
    value: Any

    def holds(self, facts: Facts) -> bool:
        own = facts[self.name]
        if self.kind == "among" or own is None:
            return self.kind == "among" and own in self.value
        if self.kind in ("above", "below"):
            return bool(own > self.value if self.kind == "above" else own < self.value)
        return bool(own % (facts.get(self.value, self.value) or 1)) == (self.kind == "ragged")

    def __str__(self) -> str:
        if self.kind == "among":
            words = [{None: "unset", True: "set"}[v] if v is None or v is True else str(v) for v in self.value]
            return f"{self.name} is {' or '.join(words)}"
        if self.kind in ("above", "below") and (edge := self.value + (1 if self.kind == "above" else -1)) % 8 == 0:
            return f"{self.name} {'>=' if self.kind == 'above' else '<='} {edge}"
        relation = {"above": ">", "below": "<", "ragged": "is no multiple of", "whole": "is a multiple of"}[self.kind]
        return f"{self.name} {relation} {self.value}"


def _conditions(failing: Sequence[Facts], axes: Sequence[str]) -> Iterator[Condition]:
    """The tightest of each kind that all failures meet, the plainest kinds first."""
    first = failing[0]
    counts = [name for name in first if all(type(facts[name]) is int for facts in failing)]
    for name in first:
        values = list(dict.fromkeys(facts[name] for facts in failing))
        if len(values) <= (1 if name in axes else 2 if name == _INPUT else _MOST_VALUES) and (
            name not in axes or values[0] in (0, 1)
        ):
            yield Condition(name, "among", tuple(sorted(values, key=lambda value: (len(str(value)), str(value)))))
    for name in counts:
        values = [facts[name] for facts in failing]
        yield from (Condition(name, "above", min(values) - 1), Condition(name, "below", max(values) + 1))
        for other in (other for other in counts if other not in axes and name in axes):
            yield Condition(name, "ragged", other)
        if tile := next((tile for tile in _TILES if all(value % tile for value in values)), None):
            yield Condition(name, "ragged", tile)
        if min(values) > 0 and (common := math.gcd(*values)) % 2 == 0:
            yield Condition(name, "whole", common & -common)


@dataclass
class Triggers:
    """`fails` runs a case; it gives None for one that is not claimed or has no verdict, and once time is up."""

    failing: list[Case]
    passing: list[Case]
    is_claimed: Callable[[Case], bool]
    fails: Callable[[Case], bool | None]
    _facts: dict[str, Facts] = field(default_factory=dict)
    _idle: set[Condition] = field(default_factory=set)
    _confirmed: dict[Condition, Condition] = field(default_factory=dict)

    def facts(self, case: Case) -> Facts:
        if case.id not in self._facts:
            self._facts[case.id] = facts_of(case)
        return self._facts[case.id]

    def find(self) -> list[Condition]:
        """Conditions that every failure meets, and that each matter."""
        for _ in range(_MOST_ROUNDS):
            known, proposed = len(self.failing), self._proposed()
            for condition, chance in proposed:
                if condition not in self._confirmed and len(self.failing) == known:
                    self._try(condition, chance, [other for other, _ in proposed if other != condition])
            if len(self.failing) == known and all(condition in self._confirmed for condition, _ in proposed):
                break
        return [self._confirmed[condition] for condition, _ in self._proposed() if condition in self._confirmed]

    def _proposed(self) -> list[tuple[Condition, float]]:
        """Each is the one that rules out most of the passes that are left, and comes with its chance."""
        failing, left = list(map(self.facts, self.failing)), list(map(self.facts, self.passing))
        axes = [*axes_of(self.failing[0].op), *self.failing[0].params.aliases]
        candidates = [c for c in _conditions(failing, axes) if c not in self._idle and all(map(c.holds, failing))]
        shapes, chosen = len({tuple(facts.values())[:-1] for facts in failing}), list[tuple[Condition, float]]()
        while left and candidates and len(chosen) < _MOST_CONDITIONS:
            best = min(candidates, key=lambda condition: sum(map(condition.holds, left)))
            inside = [facts for facts in left if best.holds(facts)]
            if len(inside) == len(left):
                break
            share = (len(inside) + len(failing)) / (len(left) + len(failing))
            chosen.append((best, share ** (len(failing) if best.name == _INPUT else shapes)))
            left = inside
        return chosen

    def _try(self, condition: Condition, chance: float, others: Sequence[Condition]) -> None:
        """Step outside it from a failing case. A failure there is a counter-example, and a pass a confirmation."""
        bases = sorted(self.failing, key=cost)
        if condition.kind in ("above", "below"):
            bases = sorted(bases, key=lambda base: abs(self.facts(base)[condition.name] - condition.value))
        outside = (
            [case for case in self._outside(base, condition) if all(o.holds(self.facts(case)) for o in others)]
            for base in bases[:8]
        )
        # One pass may be luck with the data.
        verdicts = [(case, self._run(case)) for cases in itertools.islice(filter(None, outside), 3) for case in cases]
        passed = [case for case, fails in verdicts if fails is False]
        if any(verdict for _, verdict in verdicts):
            if condition.kind in ("above", "below"):
                self._bisect(self.failing[-1], condition)
        elif passed and condition.kind in ("above", "below"):
            passes = min((self.facts(case)[condition.name] for case in passed), key=lambda n: abs(n - condition.value))
            fails = condition.value + (1 if condition.kind == "above" else -1)
            is_rounder = fails & -fails > passes & -passes  # a kernel's threshold is the rounder of the two
            self._confirmed[condition] = condition if is_rounder else replace(condition, value=passes)
        elif passed or chance < _CHANCE:
            self._confirmed[condition] = condition
        else:
            self._idle.add(condition)

    def _run(self, case: Case) -> bool | None:
        if case.id in self._facts and any(case.id == each.id for each in self.passing):
            return False
        if (fails := self.fails(case)) is not None:
            (self.failing if fails else self.passing).append(case)
        return fails

    def _outside(self, base: Case, condition: Condition) -> list[Case]:
        name, value = condition.name, self.facts(base)[condition.name]
        if name != _INPUT and base.values.get(name, ()) != value:
            return []  # it follows from other parameters
        if name in axes_of(base.op) or condition.kind != "among":
            steps = {"above": [-1], "below": [1]}.get(condition.kind, [1, -1])
            lengths = (self._sized(base, name, value, step, lambda f: not condition.holds(f)) for step in steps)
            return [case for case in lengths if case]
        seen = dict.fromkeys(self.facts(case)[name] for case in self.passing)
        changed = (replace(base, pattern=v) if name == _INPUT else base.changed(**{name: v}) for v in seen)
        return [case for case in changed if self.is_claimed(case) and not condition.holds(self.facts(case))][:3]

    def _sized(self, base: Case, name: str, start: int, step: int, wanted: Callable[[Facts], bool]) -> Case | None:
        """The claimed case whose length is the nearest to `start`, in one direction."""
        stride = base.params.multiple_of(name)
        first = start // stride * stride
        lengths = (length for length in range(first, first + step * stride * _SCANNED, step * stride) if length > 0)
        cases = (base.changed(**{name: length}) for length in lengths if (length - start) * step >= 0)
        return next((case for case in cases if wanted(facts_of(case)) and self.is_claimed(case)), None)

    def _bisect(self, base: Case, condition: Condition) -> None:
        """Move the edge of the failures out as far as it goes."""
        name, step = condition.name, -1 if condition.kind == "above" else 1
        inside = base.values[name]
        beyond = [value for case in self.passing if ((value := self.facts(case)[name] or 0) - inside) * step > 0]
        outside = max(beyond, key=lambda value: value * step) if beyond else inside
        outside = min(outside, 4 * inside + 64)
        while abs(outside - inside) > 1:
            middle = (inside + outside) // 2
            case = self._sized(base, name, middle, -step, lambda _: True)
            if case is None or (case.values[name] - inside) * step <= 0:
                return
            if (fails := self._run(case)) is None:
                return
            inside, outside = (case.values[name], outside) if fails else (inside, case.values[name])
