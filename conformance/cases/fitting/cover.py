"""Give each goal the values that add most pairs, and then cover the pairs that are left."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformance.cases.case import PROFILES, Case
from conformance.cases.claims import Method
from conformance.cases.fitting.costs import LARGEST, SMALL, cheapest, cost
from conformance.cases.fitting.goals import KINDS, Goal, Goals, is_plain
from conformance.cases.fitting.shapes import Aim, nearest_case
from conformance.cases.fitting.space import Space, why_unreachable
from conformance.cases.limits import beyond_limits
from conformance.formats import Array
from conformance.gating import where

# How many combinations one goal tries before it is given up, and the most that it meets one by one.
_ATTEMPTS, _MOST_COMBINATIONS = 8, 32
# What one kind's cases may cost together, after which a goal gives one case, and only a small one.
_ALLOWANCE = {"quick": 1 << 26, "standard": 1 << 27}
_ALLOWANCE_FOR_MODELS = 3 << 29
_LONG_GROUP, _LEAST_CASES = 256, 28
# How many cases may go to pairs, and how few combinations and patterns are all tried with each other.
_MOST_FOR_PAIRS = {"pairs": (24, 48), "all_pairs": (2000, 300)}


@dataclass(frozen=True)
class Fit:
    """A suite's entry that asks for fitted cases of one op.

    Attributes:
        like: A case with the entry's op, least profile and place.
        examples: The suite's own quick cases of the op. Pairs that they meet are not met again.
    """

    like: Case
    kinds: tuple[str, ...]
    examples: Sequence[Case] = ()
    known: dict[Any, "Fitted"] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True)
class Fitted:
    """A method's cases, from its least one; or none, and why it is `unreachable`."""

    cases: Sequence[Case] = ()
    unreachable: str = ""


def fitted(fit: Fit, method: Method, on_gpu: bool, profile: str) -> Fitted:
    """They hang on nothing but the entry, the claims and the kind of device. A profile's begin with the last one's."""
    optional = method.accepts.intersection(fit.like.op.optional)
    key = (repr(sorted(method.claims.items())), optional, method.where, method.layouts, on_gpu, profile)
    if key not in fit.known:
        fit.known[key] = _Cover(fit, method, on_gpu).run(profile)
    return fit.known[key]


class _Cover:
    """One method's cases while they are chosen. Values and patterns go by their numbers in the `space`.

    Attributes:
        alive: For each combination, whether some shape is claimed with it.
        open: `[number, number]`: the pairs that can be met and are not yet.
        met: How many cases have each number.
        whole: The combinations, each with a pattern, that some case has.
        left: What remains of the allowance of the kind at hand.
        floor: The cost of the least case; `whole_floor` is that without sampling.
    """

    def __init__(self, fit: Fit, method: Method, on_gpu: bool) -> None:
        self.fit, self.method, self.space = fit, method, Space(method)
        self.goals = Goals(self.space, fit.examples, on_gpu)
        self.cases: dict[str, Case] = {}
        self.profile, self.left, self.floor, self.whole_floor = fit.like.profile, 0.0, 0.0, 0.0
        self.alive = np.ones(len(self.space.combinations), bool)
        self.open = np.zeros((len(self.space.named),) * 2, bool)
        self.met = np.zeros(len(self.space.named), np.int64)
        self.whole: set[tuple[int, ...]] = set()
        self.columns = np.triu_indices(self.space.combinations.shape[1], 1)

    def run(self, profile: str) -> Fitted:
        least = self._least()
        if least is None:
            return Fitted(unreachable=why_unreachable(self.method))
        for _, objection in beyond_limits(least.op, least.params, least.pattern):
            return Fitted(unreachable=f"at the least shape that it claims, {objection}")
        self.floor, self.whole_floor = cost(least), cost(least.changed(sampled=None))
        self._open_pairs()
        self._add(least, self.floor)
        for case in self.fit.examples:
            if is_plain(case) and not self.method.refusal(case.params):
                self._note(case)
        for name, (least_profile, goals) in KINDS.items():
            if name in self.fit.kinds and PROFILES.index(least_profile) <= PROFILES.index(profile):
                self.profile = max(least_profile, self.fit.like.profile, key=PROFILES.index)
                self.left = _ALLOWANCE_FOR_MODELS if name == "models" else _ALLOWANCE[least_profile]
                wanted = list(goals(self.goals))
                reached = [self._reach(goal, self.alive) for goal in wanted]
                self._meet_more([(goal, first) for goal, first in zip(wanted, reached, strict=True) if first])
                if name in _MOST_FOR_PAIRS:
                    self._close(least, *_MOST_FOR_PAIRS[name])
        return Fitted(list(self.cases.values()))

    def _close(self, least: Case, most_for_pairs: int, most_for_all: int) -> None:
        self._close_all(most_for_all)
        self._close_pairs(most_for_pairs)
        for goal in self.goals.multiples(least):
            if len(self.cases) >= _LEAST_CASES:
                return
            self._reach(goal, self.alive)

    def _least(self) -> Case | None:
        """Also leaves out the combinations for which no shape is claimed."""
        space, text, found = self.space, self.method.where, dict[object, Case | None]()
        for index in range(len(self.alive) if text else min(len(self.alive), _ATTEMPTS)):
            p = space.op.signature(**space.values(index))
            named = [size for name, size in space.op.dimensions(p).items() if name in where.names(text or "1")]
            key = (*named, *map(p.multiple_of, space.axes), self.method.refusal(p))
            if key not in found:
                pattern = self._pattern(space.having(*space.combinations[index]))
                found[key] = nearest_case(self.method, vars(p), pattern, self.goals.least())
            self.alive[index] = found[key] is not None
        cases = [cheapest(case, SMALL) for case in found.values() if case]
        return min(cases, key=cost, default=None)

    def _open_pairs(self) -> None:
        rows = self.space.combinations[self.alive]
        self.open[rows[:, :, None], rows[:, None, :]] = True
        for pattern, allowed in self.space.allowed.items():
            number, values = self.space.numbers["", pattern], np.unique(self.space.combinations[self.alive & allowed])
            self.open[number, values] = self.open[values, number] = True
            self.open[number, number] = (self.alive & allowed).any()

    def _note(self, case: Case) -> None:
        numbers = self.space.numbers_of(case.values)
        numbers += [self.space.numbers["", case.pattern]] if case.pattern in self.space.allowed else []
        self.met[numbers] += 1
        if case.values["layout"] is None:  # another layout may well take another path
            self.open[np.ix_(numbers, numbers)] = False
            self.whole.add(tuple(numbers))

    def _add(self, case: Case, price: float) -> None:
        like = self.fit.like
        case = replace(case, profile=self.profile, suite=like.suite, file=like.file, line=like.line, fitted=True)
        if self.cases.setdefault(case.id, case) is case:
            self.left -= price
        self._note(case)

    def _pattern(self, mask: Array) -> str:
        """The one of the op's `shape_patterns` that has been used least."""
        space = self.space
        usable = [name for name, allowed in space.allowed.items() if (allowed & mask).any()] or list(space.allowed)
        names = [name for name in space.op.shape_patterns if name in usable] or usable[:1]
        return min(names, key=lambda name: self.met[space.numbers["", name]])

    def _ranked(self, goal: Goal, pattern: str, mask: Array, wanted: Array | None) -> Iterator[int]:
        """Combinations by the `wanted` values that they have, their likeness, the pairs that they add, and rarity."""
        space = self.space
        indices = np.flatnonzero(mask & space.allowed[pattern])
        rows = space.combinations[indices]
        liked = np.zeros(len(space.named), np.int64)
        liked[space.numbers_of(dict.fromkeys(space.domains, ...) | dict(goal.like))] = 1
        pairs = self.open[rows[:, self.columns[0]], rows[:, self.columns[1]]].sum(axis=1)
        pairs += self.open[space.numbers["", pattern]][rows].sum(axis=1)
        first = liked if wanted is None else liked * len(space.domains) + wanted
        order = np.lexsort((self.met[rows].sum(axis=1), -pairs, -first[rows].sum(axis=1)))
        # The best few, and then some from all over, since neighbours in this order tend to cost the same.
        places = [*order[:2], *order[:: max(len(order) // _ATTEMPTS, 1)]]
        for column in rows[order].T if goal.thrifty else ():  # the best with each value
            places += order[np.sort(np.unique(column, return_index=True)[1])].tolist()
        return iter(dict.fromkeys(indices[places].tolist()))

    def _reach(self, goal: Goal, mask: Array, wanted: Array | None = None) -> Case | None:
        """Add one case for a goal."""
        pattern = goal.pattern or self._pattern(mask)
        is_whole = goal.values.keys() & {"layout", "call_sequence"}  # and so cannot be sampled
        least = min(2 * self.whole_floor, LARGEST) if is_whole else 4 * self.floor
        budget = max(goal.budget, least) if self.left > 0 else min(goal.budget, SMALL)
        ranked = self._ranked(goal, pattern, mask, wanted) if pattern in self.space.allowed else ()
        built = filter(None, (self._build(goal, pattern, index) for index in ranked))
        fitting = (each for each in built if each[0] <= budget)
        found = min(fitting, key=lambda each: each[0], default=None) if goal.thrifty else next(fitting, None)
        if found is None:
            return self._reach(goal.otherwise, mask, wanted) if goal.otherwise else None
        self._add(found[1], found[0])
        return found[1]

    def _build(self, goal: Goal, pattern: str, combination: int) -> tuple[float, Case] | None:
        """A case, after its cost."""
        values = self.space.values(combination) | dict(goal.values)
        case = nearest_case(self.method, values, pattern, self._with_long_groups(goal.aim, values))
        if case is None or beyond_limits(case.op, case.params, pattern):
            return None
        case = replace(case, optional=goal.optional, brief=goal.brief)
        if (price := cost(case)) > SMALL / 4:
            price = cost(case := cheapest(case, SMALL / 4))
        return price, case

    def _with_long_groups(self, aim: Aim, values: dict[str, Any]) -> Aim:
        """A very long group is tried at more than one group, along the last axis."""
        last = self.goals.wide[-1] if self.goals.wide else ""
        size, unit = aim.sizes.get(last), self.space.op.signature(**values).unit_of(last)
        if not isinstance(size, int) or size <= 3 or unit <= _LONG_GROUP:
            return aim
        return replace(aim, sizes={**aim.sizes, last: max(size, unit + 1)})

    def _meet_more(self, reached: Sequence[tuple[Goal, Case]]) -> None:
        """Further cases for the goals that meet more than one. They take turns, so that each has its share."""
        turns = [self._further(goal, first) for goal, first in reached if goal.meets != "one"]
        for _ in itertools.zip_longest(*turns):
            if self.left <= 0:
                return

    def _further(self, goal: Goal, first: Case) -> Iterator[Case | None]:
        space, rows = self.space, self.space.combinations
        if goal.meets == "combination":
            indices = np.flatnonzero(self.alive & space.having(*space.unset_data_choices()))
            for index in indices if len(indices) <= _MOST_COMBINATIONS else ():
                yield self._reach(goal, np.arange(len(rows)) == index)
            return
        if goal.meets == "scheme":
            schemes = space.schemes()
            for scheme in np.unique(schemes[self.alive]):
                yield self._reach(goal, self.alive & (schemes == scheme))
            return
        names = space.domains if goal.meets == "value" else [space.op.variant]
        wanted = np.array([name in names for name, _ in space.named])
        wanted &= np.isin(range(len(wanted)), rows[self.alive])
        wanted[space.numbers_of(first.values)] = False
        while wanted.any():
            number = int(wanted.argmax())
            case = self._reach(goal, self.alive & space.having(number), wanted.astype(np.int64))
            wanted[[number, *(space.numbers_of(case.values) if case else ())]] = False
            yield case

    def _close_all(self, most: int) -> None:
        """Every pattern on every combination, where those are few."""
        space, everything = self.space, np.arange(len(self.alive))
        due = [
            (pattern, index) for pattern, allowed in space.allowed.items() for index in everything[allowed & self.alive]
        ]
        for pattern, index in due if len(due) <= most else ():
            if (*space.combinations[index], space.numbers["", pattern]) not in self.whole:
                self._reach(Goal(self.goals.usual(pattern), pattern=pattern, budget=2 * SMALL), everything == index)

    def _close_pairs(self, most: int) -> None:
        """With up to `most` cases, each for the pattern or else the value that has been met least."""
        space, is_pattern = self.space, np.array([not name for name, _ in self.space.named])
        for _ in range(most):
            if not (left := self.open.any(axis=1)).any():
                break
            one = np.where(left & is_pattern if (left & is_pattern).any() else left, self.met, np.inf).argmin()
            other = np.where(self.open[one], self.met, np.inf).argmin()
            mask = self.alive & space.having(int(one), int(other))
            pattern = space.named[one][1] if is_pattern[one] else self._pattern(mask)
            self._reach(Goal(self.goals.usual(pattern), pattern=pattern, budget=2 * SMALL), mask)
            self.open[one, other] = self.open[other, one] = False
        for number in np.unique(space.combinations[self.alive]):
            if not self.met[number]:  # no small case can have this value
                self.left = math.inf
                self._reach(Goal(self.goals.least(), budget=math.inf), self.alive & space.having(number))
