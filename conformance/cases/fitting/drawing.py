"""Random cases inside a method's claims, and smaller ones like a given case."""

import math
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

from conformance.cases.case import Case
from conformance.cases.claims import Method
from conformance.cases.fitting.costs import SMALL, cheapest, cost
from conformance.cases.fitting.goals import Goals
from conformance.cases.fitting.shapes import Aim, axes_of, nearest_case
from conformance.cases.fitting.space import Space
from conformance.cases.limits import objections
from conformance.op.signature import CALL_SEQUENCES, LAYOUT_CLAIMS

_RIVALS, _REPEATS = 4, 100
# A pattern that holds every value of a type needs too many calls on less.
_LEAST_FOR_ANY_PATTERN = 1 << 11


class Drawing:
    """Half of its cases are near one that has launched a new kernel, and the others like few before them."""

    def __init__(self, method: Method, on_gpu: bool, seed: int) -> None:
        self._space, self._on_gpu = Space(method), on_gpu
        self._rng = random.Random(f"{seed}:{method.op}:{method.name}")
        self._met: Counter[object] = Counter()
        self.fruitful: list[Case] = []

    def draw(self, budget: float) -> Case | None:
        """None if this draw met no claimed case that costs at most `budget`."""
        near = self._rng.choice(self.fruitful) if self.fruitful and self._rng.random() < 0.5 else None
        drawn = (self._draw(near) for _ in range(_RIVALS))
        rivals = [case for case in drawn if case and cost(case) <= budget]
        if not rivals:
            return None
        case = min(rivals, key=lambda case: min(self._met[feature] for feature in _features(case)))
        self._met.update(_features(case))
        return case

    def _draw(self, near: Case | None) -> Case | None:
        space, rng = self._space, self._rng
        if not len(space.combinations):
            return None
        index = rng.randrange(len(space.combinations))
        long = rng.choice([*space.axes, None, None, None])
        values, sizes = space.values(index), {name: self._size(name, long=name == long) for name in space.axes}
        if near is not None:
            changed = rng.choice([*space.axes, None])
            sizes = {name: size if name == changed else near.values[name] for name, size in sizes.items()}
            values |= {name: near.values[name] for name in space.domains if changed}
        aim = Goals(space, (), self._on_gpu).aim(sizes, down=rng.random() < 0.5)
        patterns = [name for name, allowed in space.allowed.items() if allowed[index]]
        plain = [name for name in space.op.shape_patterns if name in patterns] or patterns[:1]
        case = nearest_case(space.method, values | self._setting(), rng.choice(plain), aim) if plain else None
        if case is None:
            return None
        if rng.random() < 0.5 and space.op.elements(case.params) >= _LEAST_FOR_ANY_PATTERN:
            case = Case(case.op_name, case.values, rng.choice(patterns))
        case = cheapest(case, SMALL)
        if cost(case) < SMALL / 16 and not case.values["call_sequence"] and rng.random() < 0.4:
            case = case.changed(repeat=_REPEATS)
        return None if objections(case.op, case.params, case.pattern) else case

    def _size(self, name: str, *, long: bool) -> int:
        rng, param = self._rng, self._space.axes[name]
        most = param.most or (1 << 17 if long and param.kind == "count" else 600)
        most = (
            min(most, 16) if not long and (param.most or name == self._space.op.tokens) and rng.random() < 0.6 else most
        )
        size = round(most ** rng.random())
        if rng.random() < 0.4:
            tile = 1 << rng.randint(0, int(math.log2(size)))
            size = max(size // tile * tile + rng.choice([-1, 0, 0, 1]), 1)
        return size

    def _setting(self) -> dict[str, Any]:
        layouts = [name for name, claim in LAYOUT_CLAIMS.items() if claim in self._space.method.layouts]
        sequences = list(CALL_SEQUENCES)[: 3 if self._on_gpu else 2]
        settings = [*({"layout": name} for name in layouts), *({"call_sequence": name} for name in sequences)]
        return self._rng.choice(settings) if self._rng.random() < 0.15 else {}


def _features(case: Case) -> list[object]:
    """The variant with the class of each length."""
    variant, sizes = case.values.get(case.op.variant), case.op.dimensions(case.params).items()
    return [(variant, case.pattern), *((variant, name, (size or 0).bit_length()) for name, size in sizes)]


def smaller_cases(case: Case, method: Method) -> Iterator[Case]:
    """Claimed cases with one option fewer, or one axis shorter: the boldest steps first."""
    axes = axes_of(case.op)
    for name, param in case.op.parameters.items():
        if param.default is None and case.values[name] is not None and name not in ("repeat", "sampled"):
            plainer = case.changed(**{name: None})
            if not (objections(case.op, plainer.params, case.pattern) or method.refusal(plainer.params)):
                yield plainer
    sizes = {name: case.values[name] for name in axes}
    for share, (name, size) in ((share, each) for share in (0, 1 / 8, 1 / 2, 7 / 8, 1) for each in sizes.items()):
        longest = max(size) if isinstance(size, tuple) else size
        shorter = max(min(int(longest * share), longest - 1), 1)
        aim = Aim({name: 0, **sizes} | {name: (shorter,) if isinstance(size, tuple) else shorter}, down=True)
        found = nearest_case(method, {**case.values, **dict.fromkeys(axes), "sampled": None}, case.pattern, aim)
        if found and cost(found) < cost(case.changed(sampled=None)):
            yield cheapest(found, SMALL)
