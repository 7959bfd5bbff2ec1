"""One call's inputs, the patterns that make them, and the faults that they can show."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

import numpy as np
from typing_extensions import TypeVar

from conformance.api import Numerics
from conformance.bounds import Arithmetic, Expected, Weights
from conformance.formats import Array, load
from conformance.op.calls import Arguments, Call, Caller, Copies, Outputs, Sequel
from conformance.op.signature import Objections, Operand, Signature
from conformance.op.signature.operand import DECODING
from conformance.op.verdict import Verdict

if TYPE_CHECKING:
    from conformance.op.base import Op

Rng: TypeAlias = np.random.Generator
Comparison: TypeAlias = tuple[Expected, Array]
Examiner: TypeAlias = Callable[["Problem", Caller, Numerics], Verdict]
S = TypeVar("S", bound=Signature, default=Any)
_T = TypeVar("_T")


@dataclass(frozen=True)
class Pattern:
    """A kind of input.

    Attributes:
        build: Gives the tensor arguments of one call, or a list of them for several calls.
            Arguments that are named like a parameter are added for it.
        dense: Rounding errors on this data are independent. A probe's may all go one way.
        examiner: Takes the place of the five checks, for inputs that are not held as arrays.
        rules: What it needs of the parameters, beyond the signature's own rules.
    """

    build: Callable[[Any, Rng], Arguments | Sequence[Arguments]]
    dense: bool = False
    examiner: Examiner | None = None
    rules: Callable[[Any], Objections] = lambda p: iter(())

    def first_call(self, params: Signature, rng: Rng) -> Arguments:
        built = self.build(params, rng)
        return built if isinstance(built, Mapping) else built[0]

    def altered(self, name: str, change: Callable[[Array], Array]) -> Pattern:
        """Its first call, with one argument changed."""

        def build(p: Signature, rng: Rng) -> Arguments:
            arguments = self.first_call(p, rng)
            return {**arguments, name: change(arguments[name])}

        return replace(self, build=build)

    def needing(self, parameter: str, holds: Callable[[Any], object], what: str) -> Pattern:
        """With one more rule."""

        def rules(p: Signature) -> Objections:
            yield from self.rules(p)
            if not holds(p):
                yield parameter, what

        return replace(self, rules=rules)


@dataclass
class Problem(Generic[S]):
    """One call's arguments, with all that has been worked out from them. All backends share it.

    With a `focus`, only that row of the outputs need be judged: a costly model may leave the others free.
    With a `driver`, its call is made at a greater size, or after another.
    A `brief` one is called once, under that poison. `layouts` take the place of the case's.
    Weights that it has in common with the problem that it is `like` are decoded once.
    """

    op: Op[S]
    params: S
    arguments: Arguments
    dense: bool
    title: str = ""
    examiner: Examiner | None = None
    focus: int | None = None
    _known: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    driver: Copies | Sequel | None = None
    brief: str = ""
    layouts: Mapping[str, str] | None = None
    like: Problem[S] | None = field(default=None, repr=False)

    @property
    def call(self) -> Call:
        """With the layout that the case asks for."""
        layout = self.params.layout
        layouts = dict.fromkeys(self.op.laid_out, layout) if layout else {}
        if layout == "mixed":  # neither neighbours nor every other one are alike
            layouts = {name: "sliced" for place, name in enumerate(layouts) if place % 4 in (0, 3)}
        return Call(self.arguments, self.brief or "nan", self.layouts or layouts, self.driver)

    def once(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """`compute()`, remembered under `key`. Only the last few are kept, whatever the number of backends."""
        value: _T = self._known.pop(key) if key in self._known else compute()
        self._known[key] = value
        while len(self._known) > 16:
            del self._known[next(iter(self._known))]
        return value

    def forget(self) -> None:
        """Free all that was worked out."""
        self._known.clear()

    def values(self, name: str) -> Array:
        """A tensor argument's exact values, as float64."""
        return self.once(("values", name), lambda: load(self.arguments[name]))

    def weights(self, operand: Operand) -> Weights:
        """An operand's exact values, as float64."""
        if self.like is not None and all(
            self.arguments.get(name) is self.like.arguments.get(name) for name in (*operand.names.values(), DECODING)
        ):
            return self.like.weights(operand)
        return self.once(operand, lambda: operand.weights(self.arguments))

    def size_of(self, axis: str) -> int | None:
        """An axis's length, which may also be a plain argument."""
        return self.params.size_of(axis) if hasattr(self.params, axis) else self.arguments[axis]

    def arithmetic(self, numerics: Numerics) -> Arithmetic:
        return Arithmetic(numerics, self.dense)

    def changed(self, **arguments: Any) -> Problem[S]:
        """The same problem with some arguments replaced, and the parameters that those state."""
        fields = self.params.fields
        stated = {name: value for name, value in arguments.items() if name in fields and fields[name].argument}
        params = self.params.changed(**stated) if stated else self.params
        return replace(self, params=params, arguments={**self.arguments, **arguments}, _known={}, like=None)


@dataclass(frozen=True)
class Hypothesis:
    """A fault, as the `problem` that a kernel with it solves correctly, or its `outputs` put right.

    Attributes:
        inexcusable: It computes another formula, however little that changes, so no declaration is advised for it.
    """

    cause: str
    problem: Problem | None = None
    outputs: Outputs | None = None
    inexcusable: bool = False
