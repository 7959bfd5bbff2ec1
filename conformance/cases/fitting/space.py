"""The values that a method claims, apart from the lengths of axes."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.cases.claims import Method
from conformance.cases.fitting.shapes import axes_of
from conformance.formats import Array
from conformance.gating import where
from conformance.op import Op
from conformance.op.signature import Param, Signature
from conformance.ops import get_op

# Where there are more, some are drawn, and each is mended by drawing again a value that a rule blames.
_MOST_COMBINATIONS, _DRAWS, _MOST_MENDS = 1 << 13, 1 << 10, 40
# Stands for any value of lengths that go with those of an axis, as keys go with queries.
_SOME_LENGTHS = (1,)


def can_fit(op: Op) -> bool:
    """Only a signature with tensors says which shapes are valid."""
    return op.signature is not Signature and bool(op.common) and bool(op.bind().tensors)


def _values(op: Op, param: Param, method: Method) -> list[Any]:
    """The default comes first, if it is claimed."""
    values: list[Any] = [param.default]
    if param.name in method.claims:
        values = [
            *(
                value
                for value in values
                if (value is None and not param.exclusive) or value in method.claims[param.name]
            )
        ]
        values += method.claims[param.name]
    elif param.kind == "choice":
        values += param.choices
    elif param.kind == "flag":
        values.append(True)
    elif param.kind == "lengths":
        values.append(_SOME_LENGTHS)
    elif param.kind == "count":
        values += param.tries or (max(param.least, 1), 3 * (param.default or 1))
        text, unset = where.part_on(method.where or "1", param.name), dict.fromkeys(op.dimensions(op.bind()))
        named = where.constants(text, unset) if param.name in where.names(text) else []
        values += [value + step for value in named for step in (0, 1, -1) if value + step >= max(param.least, 1)]
    else:
        values += param.tries
    usual = set(op.needs(op.bind()))
    return [v for v in dict.fromkeys(values) if set(op.needs(op.bind({param.name: v}))) <= usual | method.accepts]


class Space:
    """Each value of each parameter that is no axis has a number, and so has each pattern.

    Attributes:
        numbers: By the parameter's name and the value. A pattern's name is "".
        combinations: `[combination, parameter]`: the numbers of values that go together and are claimed.
        allowed: For each pattern that holds its input as arrays, the combinations that it can be built for.
    """

    def __init__(self, method: Method) -> None:
        self.method, self.op = method, get_op(method.op)
        op = self.op
        self.axes = axes_of(op)
        own = [op.parameters[param.name] for param in op.params if param.name not in self.axes]
        self.domains = {param.name: _values(op, param, method) for param in own}
        self.domains = {k: v for k, v in self.domains.items() if v != [None] or not op.parameters[k].is_later_than(1)}
        patterns = [name for name, pattern in op.patterns.items() if pattern.examiner is None]
        self.named = [(name, value) for name, values in {**self.domains, "": patterns}.items() for value in values]
        self.numbers = {pair: number for number, pair in enumerate(self.named)}
        self._unset = dict.fromkeys(op.parameters)
        rows = [[self.numbers[pair] for pair in values.items()] for values in self._product() if self._holds(values)]
        self.combinations: Array = np.array(rows, np.int64).reshape(len(rows), len(self.domains))
        defaults = {name: param.default for name, param in self.axes.items()}
        bound = [op.signature(**self.values(index) | defaults) for index in range(len(rows))]
        self.allowed = {
            name: np.array([all(blamed in self.axes for blamed, _ in op.patterns[name].rules(p)) for p in bound], bool)
            for name in patterns
        }

    def _product(self) -> Iterator[dict[str, Any]]:
        domains, rng = self.domains.values(), random.Random(0)
        if math.prod(map(len, domains)) <= _MOST_COMBINATIONS:
            chosen: Any = itertools.product(*domains)
        else:
            chosen = dict.fromkeys(self._drawn(rng) for _ in range(_DRAWS))
        return (dict(zip(self.domains, values, strict=True)) for values in chosen)

    def _drawn(self, rng: random.Random) -> tuple[Any, ...]:
        def draw(name: str) -> Any:
            return self.domains[name][int(rng.random() * len(self.domains[name]))]

        p = self.op.signature(**self._unset | {name: draw(name) for name in self.domains})
        for _ in range(_MOST_MENDS):
            if not (blamed := [name for name, _ in p.rules() if name in self.domains]):
                break
            vars(p).update({name: draw(name) for name in blamed})
        return tuple(vars(p)[name] for name in self.domains)

    def _holds(self, values: dict[str, Any]) -> bool:
        p, text = self.op.signature(**self._unset | values), self.method.where
        is_allowed = not any(p.rules()) and not self.method.unclaimed_value(p)
        return is_allowed and (not text or where.holds(text, self.op.dimensions(p)))

    def values(self, combination: int) -> dict[str, Any]:
        """Of all the op's parameters. Axes are unset."""
        return self._unset | dict(self.named[number] for number in self.combinations[combination])

    def numbers_of(self, values: Mapping[str, Any]) -> list[int]:
        """Those of a case's values that are in the space."""
        pairs = ((name, _SOME_LENGTHS if isinstance(values[name], tuple) else values[name]) for name in self.domains)
        return [self.numbers[pair] for pair in pairs if pair in self.numbers]

    @property
    def dtypes(self) -> list[str]:
        return [name for name in self.domains if name.endswith("dtype")]

    def schemes(self) -> Array:
        """For each combination, a number that it shares with those that differ only in dtypes and options."""
        kept = [name not in self.dtypes and values[0] is not None for name, values in self.domains.items()]
        return np.unique(self.combinations * np.array(kept, bool), axis=0, return_inverse=True)[1]

    def unset_data_choices(self) -> list[int]:
        """The numbers that leave out each choice which changes the data alone, as a routing does."""
        choices = (param for param in self.op.params if param.kind == "choice" and not param.claimable)
        return [self.numbers[param.name, None] for param in choices if (param.name, None) in self.numbers]

    def having(self, *numbers: int) -> Array:
        """Which combinations go with all of these values and patterns."""
        mask = np.ones(len(self.combinations), bool)
        for number in numbers:
            name, value = self.named[number]
            mask &= (self.combinations == number).any(axis=1) if name else self.allowed[value]
        return mask


def why_unreachable(method: Method) -> str:
    """For a method that claims no case: the first of its claims without which it would."""
    op = get_op(method.op)
    free = Space(replace(method, where=None, accepts=frozenset(op.optional)))
    if not len(free.combinations):
        claimed = {name: values[-1] for name, values in method.claims.items() if values}
        reasons = (reason for _, reason in op.bind(claimed).rules())
        return f"no values that it claims go together: {next(reasons, 'the op allows none of them')}"
    bound = [op.signature(**free.values(index)) for index in range(len(free.combinations))]
    refusals = [replace(method, where=None).refusal(p) for p in bound]
    if all(refusals):
        return str(refusals[0])
    p = bound[refusals.index(None)]
    steps = [f"{name} % {step} == 0" for name in free.axes if (step := p.multiple_of(name)) > 1]
    return f"no shape satisfies {method.where!r}" + f" together with the op's {' and '.join(steps)}" * bool(steps)
