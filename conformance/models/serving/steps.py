"""A model as the steps of a forward pass, each with the ways in which kernels can serve it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from conformance.cases import Case, Method, make_case
from conformance.errors import InputError
from conformance.formats import FLOAT_DTYPES
from conformance.ops import get_op

TOKENS = (1, 16, 67, 512, 4099)


@dataclass(frozen=True)
class Options:
    """How the model is to be served."""

    tensor_parallel: int = 1
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    route: str | None = None


@dataclass(frozen=True)
class Free:
    """The values among which an engine may choose, the most usual first. If `open`, so is any that a method claims."""

    values: tuple[Any, ...]
    open: bool = False


@dataclass(frozen=True)
class Call:
    """One call of an op, but for its floating-point types, which are the model's unless `values` has them.

    Attributes:
        batch: The parameters that change with the number of tokens.
        optional: A backend serves the step without it.
    """

    op: str
    values: Mapping[str, Any]
    batch: Mapping[str, Any]
    optional: bool = False

    def cases(self, dtype: str, methods: Sequence[Method] = ()) -> Iterator[Case]:
        """One for each choice of the free parameters. Raises `Uncovered` if the op allows none."""
        op, objections = get_op(self.op), list[str]()
        types = {name: Free((dtype, *FLOAT_DTYPES)) for name in op.parameters if name.endswith("dtype")}
        choices = {name: _choices(name, value, methods) for name, value in {**types, **self.values}.items()}
        for chosen in (combinations := list(itertools.product(*choices.values()))):
            if isinstance(case := _case(op.name, **dict(zip(choices, chosen, strict=True)) | {**self.batch}), Case):
                yield case
            else:
                objections.append(case)
        if len(objections) == len(combinations):
            raise Uncovered(f"the harness has no such case of {self.op}: {objections[0]}")


@lru_cache(maxsize=1 << 15)
def _case(op_name: str, /, **values: Any) -> Case | str:
    """Or else the op's objection, without the advice to a suite's author."""
    op = get_op(op_name)
    try:
        case = make_case(op_name, (*op.shape_patterns, *op.patterns)[0], **values, sampled=True)
    except InputError as error:
        return str(error).partition(";")[0]
    return replace(case, optional=True, brief=True)


def _choices(name: str, value: Any, methods: Sequence[Method]) -> list[Any]:
    if not isinstance(value, Free):
        return [value]
    claimed = (each for method in methods if value.open for each in method.claims.get(name, ()))
    return list(dict.fromkeys([*value.values, *claimed]))


Way = tuple[Call, ...]


@dataclass(frozen=True)
class Step:
    """For each number of tokens, the ways to serve it, the most usual first. One is enough."""

    name: str
    ways: Mapping[int, Sequence[Way]]


@dataclass
class Model:
    """What serving a model asks of a backend.

    Attributes:
        uncovered: The parts for which the harness has no op, or which it does not understand.
        notes: What was assumed.
    """

    title: str
    dtype: str
    steps: list[Step] = field(default_factory=list)
    uncovered: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, ways: Callable[[int], Sequence[Way]], tokens: Sequence[int] = TOKENS) -> None:
        """Layers that make the same calls share a step."""
        with self.covering(name):
            if (step := Step(name, {count: ways(count) for count in tokens})) not in self.steps:
                self._require_a_case(step.ways[tokens[0]])
                self.steps.append(step)

    def _require_a_case(self, ways: Sequence[Way]) -> None:
        objections = []
        for way in ways:
            try:
                next(way[-1].cases(self.dtype))
                return
            except Uncovered as objection:
                objections.append(objection)
        raise objections[0]

    @contextmanager
    def covering(self, name: str) -> Iterator[None]:
        """A step that raises `Uncovered` is listed as that."""
        try:
            yield
        except Uncovered as reason:
            self.leave_out(f"{name}: {reason}")

    def leave_out(self, part: str) -> None:
        if part not in self.uncovered:
            self.uncovered.append(part)


class Uncovered(Exception):
    """The harness has no op for a step. The message says for what."""
