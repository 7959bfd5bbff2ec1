"""What an op states about itself. From this it gets cases, all five checks and a diagnosis."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from conformance.api import Numerics
from conformance.bounds.estimate import Arithmetic
from conformance.bounds.limits import Expected
from conformance.errors import InputError
from conformance.files.tensors import Stored as Stored
from conformance.formats import Array
from conformance.formats.dtypes import FLOAT_DTYPES, float_format, load, store
from conformance.op.calls import Arguments, Caller, Outputs
from conformance.op.params import COMMON, Param, Params
from conformance.op.relations import Relation
from conformance.op.verdict import Verdict

Rng: TypeAlias = np.random.Generator
Comparison: TypeAlias = tuple[Expected, Array]
Examiner: TypeAlias = Callable[["Problem", Caller, Numerics], Verdict]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Pattern:
    """A kind of input.

    Attributes:
        build: Gives the tensor arguments of one call, or a list of them for several calls.
            Arguments that are named like a parameter are added for it.
        dense: Rounding errors on this data are independent. A probe's may all go one way.
        examiner: Takes the place of the five checks, for inputs that are not held as arrays.
    """

    build: Callable[[Params, Rng], Arguments | Sequence[Arguments]]
    dense: bool = False
    examiner: Examiner | None = None

    def first_call(self, params: Params, rng: Rng) -> Arguments:
        built = self.build(params, rng)
        return built if isinstance(built, Mapping) else built[0]


@dataclass(frozen=True)
class Output:
    """What one returned tensor must be. Only its first `rows` rows are checked, if that is set."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    rows: int | None = None


@dataclass
class Problem:
    """One call's arguments, with all that has been worked out from them. All backends share it.

    With a `focus`, only that row of the outputs need be judged: a costly model may leave the others free.
    """

    op: Op
    params: Params
    arguments: Arguments
    dense: bool
    title: str = ""
    examiner: Examiner | None = None
    focus: int | None = None
    _known: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def once(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """`compute()`, remembered under `key`. Only the last few are kept, whatever the number of backends."""
        value: _T = self._known.pop(key) if key in self._known else compute()
        self._known[key] = value
        while len(self._known) > 16:
            del self._known[next(iter(self._known))]
        return value

    def values(self, name: str) -> Array:
        """A tensor argument's exact values, as float64."""
        return self.once(("values", name), lambda: load(self.arguments[name]))

    def arithmetic(self, numerics: Numerics) -> Arithmetic:
        return Arithmetic(numerics, self.dense)

    def changed(self, **arguments: Any) -> Problem:
        """The same problem with some arguments replaced."""
        return replace(self, arguments={**self.arguments, **arguments}, _known={})


@dataclass(frozen=True)
class Hypothesis:
    """A fault, as the `problem` that a kernel with it solves correctly, or its `outputs` put right."""

    cause: str
    problem: Problem | None = None
    outputs: Outputs | None = None


class Op:
    """An operation. A module of `conformance.ops` lists its instances in `OPS`.

    Attributes:
        params: Its parameters, in the order of a case's id. One added later must default to unset.
        arguments: What every call has.
        optional: The other arguments, each with the parameter that sets it.
        laid_out: The arguments that a case's `layout` applies to.
        linear_in: An argument that its sums grow with, which a diagnosis may make smaller.
        can_focus: Its model is much cheaper for a problem with a `focus`.
        is_product: Its output is `x @ W.T` and nothing more, so one activation shows one weight.
        variant: The parameter that names the number format, for reports.
        looser: Fields of `Numerics` that bear on it, with the values to try when suggesting a declaration.
        sharpest: Patterns whose limits a looser declaration widens least. One that is suggested must pass them.
    """

    name: str
    params: tuple[Param, ...]
    arguments: tuple[str, ...]
    optional: Mapping[str, str] = {}
    patterns: Mapping[str, Pattern]
    laid_out: tuple[str, ...] = ("x",)
    linear_in: str | None = None
    can_focus: bool = False
    is_product: bool = False
    variant: str = "format"
    looser: Mapping[str, Sequence[Any]] = {"intermediates": ("float16", "bfloat16"), "flush_subnormals": (True,)}
    sharpest: tuple[str, ...] = ()
    common: ClassVar[tuple[Param, ...]] = COMMON

    @cached_property
    def parameters(self) -> dict[str, Param]:
        return {param.name: param for param in (*self.params, *self.common)}

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        """(parameter, what is wrong) for values that do not go together. Those left to a source are None."""
        return iter(())

    def needs(self, p: Params) -> list[str]:
        """The optional arguments that a case sets."""
        return [argument for argument, name in self.optional.items() if getattr(p, name) is not None]

    def dimensions(self, p: Params) -> dict[str, int | None]:
        """The names that `where` may use."""
        return {param.name: getattr(p, param.name) for param in self.params if param.kind == "count"}

    def elements(self, p: Params) -> int:
        """About how many elements the largest tensor has."""
        return int((p.m or 1) * (p.k or 1))

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        """A call's tensor arguments around one real tensor. Sets the parameters that it decides in `p`."""
        raise InputError(f"{self.name} cannot be built around one tensor; give the source's `arguments`")

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        """The parameters that a user's own arguments decide."""
        return dict(zip(("m", "k"), arguments[self.laid_out[0]].shape, strict=True))

    def outputs(self, problem: Problem) -> tuple[Output, ...]:
        raise NotImplementedError

    def compare(self, problem: Problem, outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        """The error model: what each output may hold, beside what it does hold, as float64."""
        raise NotImplementedError

    def readings(self, problem: Problem, numerics: Numerics) -> Sequence[Problem]:
        """The problems that a kernel under `numerics` may solve; passing one of them is enough."""
        if not numerics.flush_subnormals:
            return (problem,)
        return problem, problem.once("flushed", lambda: problem.changed(**self.flushed(problem.arguments)))

    def flushed(self, arguments: Arguments) -> Arguments:
        """The arguments that change if subnormal inputs are taken for zero."""
        return {
            name: store(
                np.where(np.abs(load(value)) < float_format(value.dtype).min_normal, 0.0, load(value)), value.dtype.name
            )
            for name, value in arguments.items()
            if isinstance(value, np.ndarray) and value.dtype.name in FLOAT_DTYPES
        }

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        return iter(())

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        """Known faults. One is named only if the outputs pass every check under it."""
        return iter(())

    def labels(self, problem: Problem) -> Mapping[str, Array]:
        """Parts that a fault may keep to, such as experts: a boolean `[part, row]` of the rows that each reaches."""
        return {}

    def features(self, problem: Problem) -> Iterator[tuple[str, Array]]:
        """Numbers that a fault may depend on, such as "the code", each shaped like some comparison."""
        return iter(())

    def behaviour(self, problem: Problem, outputs: Outputs) -> str:
        """What the kernel does where no standard fixes the answer."""
        return ""
