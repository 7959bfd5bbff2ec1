"""What an op states about itself. From this it gets cases, all five checks and a diagnosis."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, Generic

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Expected
from conformance.errors import InputError
from conformance.files.tensors import Stored
from conformance.formats import FLOAT_DTYPES, Array, float_format, load, store
from conformance.op.batches import Rebatch, redrawn
from conformance.op.calls import Arguments, Output, Outputs
from conformance.op.problem import Comparison, Hypothesis, Pattern, Problem, Rng, S
from conformance.op.relations import Relation
from conformance.op.signature import Objections, Signature
from conformance.op.signature.operand import DECODING
from conformance.op.signature.params import COMMON, Param

_RELEASED_NAMES = {"looser": "relaxations", "sharpest": "exact_patterns"}


class Op(Generic[S]):
    """An operation: a `signature`, input `patterns`, and an error model in `expect` or `compare`.

    A module lists its instances in `OPS`. An op without a signature states `params`, `arguments`, `optional` and
    `outputs` itself, and is taken to work on `[m, k]`.

    Attributes:
        linear_in: An argument that its sums grow with, which a diagnosis may make smaller.
        can_focus: Its model is much cheaper for a problem with a `focus`.
        is_product: Its output is `x @ W.T` and nothing more, so one activation shows one weight.
        runs_layers: With it, a backend can run some quantized part of a model.
        since: The `api` that brought it.
        variant: The parameter that names the number format, for reports.
        relaxations: Fields of `Numerics` that bear on it, with the values that `measure` tries, tightest first.
        exact_patterns: Patterns whose limits a relaxation widens least, which `measure` tries first.
        shape_patterns: Patterns that show a wrong or missing element at any shape; the first pattern if none.
        tokens: The axis that grows with the batch, if it has that one.
        long_sum: A pattern and sizes that make an output a long sum, whose two halves have the same weights.
        effort: The judge's work on an element, relative to a plain product's. Fitted cases are so much smaller.
    """

    name: str
    signature: type[S] = Signature  # type: ignore[assignment]
    patterns: Mapping[str, Pattern]
    linear_in: str | None = None
    can_focus: bool = False
    is_product: bool = False
    runs_layers: bool = False
    since: int = 1
    variant: str = "format"
    relaxations: Mapping[str, Sequence[Any]] = {"intermediates": ("float16", "bfloat16"), "flush_subnormals": (True,)}
    exact_patterns: tuple[str, ...] = ()
    shape_patterns: tuple[str, ...] = ()
    tokens: str = "m"
    long_sum: tuple[str, Mapping[str, Any]] | None = None
    effort: float = 1.0
    common: ClassVar[tuple[Param, ...]] = COMMON
    looser, sharpest = relaxations, exact_patterns

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for pair in _RELEASED_NAMES.items():
            for stated, other in (pair, pair[::-1]):
                if stated in vars(cls):
                    setattr(cls, other, vars(cls)[stated])

    def expect(self, problem: Problem[S], numerics: Numerics) -> Expected | Sequence[Expected]:
        """The error model: what each output may hold."""
        raise NotImplementedError

    def compare(self, problem: Problem[S], outputs: Outputs, numerics: Numerics) -> Sequence[Comparison]:
        """What may be held, beside what is, as float64. Override it if limits hang on the outputs themselves."""
        expected = problem.once(numerics, lambda: self.expect(problem, numerics))
        each = [expected] if isinstance(expected, Expected) else expected
        return list(zip(each, map(load, outputs), strict=True))

    def anticipate(self, problem: Problem[S], numerics: Numerics) -> None:
        """Work out, while the kernel runs, what `compare` will need. For an op with fixed limits."""
        problem.once(numerics, lambda: self.expect(problem, numerics))

    def judged(self, problem: Problem[S], outputs: Outputs) -> Outputs:
        """What all checks see of the outputs: no padding, and a plain order."""
        return outputs

    def distance(self, problem: Problem[S], outputs: Outputs, comparisons: Sequence[Comparison]) -> float:
        """How far the outputs are from the right answer as a whole, relative to its size. Zeros are at 1."""
        return max(expected.distance(got) for expected, got in comparisons)

    def readings(self, problem: Problem[S], numerics: Numerics) -> Sequence[Problem[S]]:
        """The problems that a kernel under `numerics` may solve; passing one of them is enough."""
        if numerics.offsets or numerics.e8m0_zero:
            problem = problem.once((DECODING, numerics), partial(problem.changed, **{DECODING: numerics}))
        if not numerics.flush_subnormals:
            return (problem,)
        return problem, problem.once("flushed", lambda: problem.changed(**self.flushed(problem.arguments)))

    def posed(self, problem: Problem[S], numerics: Numerics) -> Problem[S]:
        """The problem that is put to a kernel whose conventions rule some inputs out."""
        return problem

    def flushed(self, arguments: Arguments) -> Arguments:
        """The arguments that change if subnormal inputs are taken for zero."""
        return {
            name: store(
                np.where(np.abs(load(value)) < float_format(value.dtype).min_normal, 0.0, load(value)), value.dtype.name
            )
            for name, value in arguments.items()
            if isinstance(value, np.ndarray) and value.dtype.name in FLOAT_DTYPES
        }

    def from_tensor(self, p: S, rng: Rng, tensor: Stored) -> Arguments:
        """A call's tensor arguments around one real tensor. Sets the parameters that it decides in `p`."""
        raise InputError(f"{self.name} cannot be built around one tensor; give the source's `arguments`")

    def relations(self, problem: Problem[S], rng: Rng) -> Iterator[Relation]:
        return iter(())

    def rebatched(self, problem: Problem[S], rng: Rng, size: int) -> Rebatch | None:
        """Some of the problem's tokens in a batch of `size`."""
        return redrawn(problem, rng, self.tokens, size) if problem.params.extents_of(self.tokens) else None

    def served(self) -> Sequence[Mapping[str, Any]]:
        """The parameters that real models' layers give it, but for the tokens."""
        return ()

    def hypotheses(self, problem: Problem[S], outputs: Outputs) -> Iterator[Hypothesis]:
        """Known faults. One is named only if the outputs pass every check under it."""
        return iter(())

    def rare_hypotheses(self, problem: Problem[S], outputs: Outputs) -> Iterator[Hypothesis]:
        """Further ones, for the few failures that are diagnosed in depth. Those that any op has need no mention."""
        return iter(())

    def terms_shape(self, problem: Problem[S]) -> tuple[int, int]:
        """How many different sums a `long_sum` problem can hold, and their length."""
        raise NotImplementedError

    def with_terms(self, problem: Problem[S], terms: Array) -> Problem[S]:
        """That problem with these terms, each still under its weight."""
        raise NotImplementedError

    def sparse_probes(self, problem: Problem[S], rng: Rng) -> Iterator[Problem[S]]:
        """From a problem of the pattern `exact`, those on which even 16-bit arithmetic is exact."""
        return iter(())

    def labels(self, problem: Problem[S]) -> Mapping[str, Array]:
        """Parts that a fault may keep to, such as experts: a boolean `[part, row]` of the rows that each reaches."""
        return {}

    def features(self, problem: Problem[S]) -> Iterator[tuple[str, Array]]:
        """Numbers that a fault may depend on, such as "the code", each shaped like some comparison."""
        return iter(())

    def behaviour(self, problem: Problem[S], outputs: Outputs) -> str:
        """What the kernel does where no standard fixes the answer."""
        return ""

    # The rest follows from the signature.

    @cached_property
    def params(self) -> tuple[Param, ...]:
        """Its own parameters, in the order of a case's id. One that is added later must default to unset."""
        return tuple(self.signature.fields.values())

    @cached_property
    def parameters(self) -> dict[str, Param]:
        return {param.name: param for param in (*self.params, *self.common)}

    def bind(self, values: Mapping[str, Any] = {}) -> S:
        """The signature with these values, and the defaults for the rest."""
        return self.signature(**{name: param.default for name, param in self.parameters.items()} | dict(values))

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        """What every call has."""
        return tuple(name for name, value in self.bind().arguments().items() if value is not None)

    @cached_property
    def optional(self) -> Mapping[str, str]:
        """The other arguments, each with the parameter that sets it."""
        names = (name for name in self.bind().arguments() if name not in self.arguments)
        return {name: self.signature.switches.get(name, name) for name in names}

    @cached_property
    def laid_out(self) -> tuple[str, ...]:
        """The arguments that a case's `layout` applies to."""
        return self.arguments[:1] if self.signature is not Signature else ("x",)

    @property
    def has_fixed_limits(self) -> bool:
        """Whether each element's limits hang on the inputs alone."""
        return type(self).compare is Op.compare

    def is_known_to(self, api: int, p: S) -> bool:
        """Whether that `api` had every parameter that a case sets, and its value."""
        chosen = ((param.known_to(api), getattr(p, name)) for name, param in self.parameters.items())
        return all(known is None or value is None or value in known for known, value in chosen)

    def later_than(self, api: int) -> list[str]:
        """The optional arguments that a later `api` brought."""
        return [
            name
            for name, by in self.optional.items()
            if by in self.parameters and self.parameters[by].is_later_than(api)
        ]

    def needs(self, p: S) -> list[str]:
        """The optional arguments that a case sets."""
        given = p.arguments()
        return [name for name, switch in self.optional.items() if given.get(name, vars(p).get(switch)) is not None]

    def objections(self, p: S, pattern: str) -> Objections:
        """Why these values make no case. `pattern` is empty for real tensors."""
        broken = list(p.rules()) or list(p.indivisible())
        return iter(broken or (self.patterns[pattern].rules(p) if pattern else ()))

    def dimensions(self, p: S) -> dict[str, int | None]:
        """The names that `where` may use."""
        counts = {param.name: param.name for param in self.params if param.kind == "count"}
        return {name: p.size_of(attribute) for name, attribute in {**counts, **p.aliases}.items()}

    def elements(self, p: S) -> int:
        """About how many elements the largest tensor has."""
        sizes = [tensor.elements(p.size_of) for tensor in p.tensors]
        return max(sizes, default=(p.size_of("m") or 1) * (p.size_of("k") or 1))

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        """The parameters that a user's own arguments decide."""
        if self.signature is Signature:
            return dict(zip(("m", "k"), arguments[self.laid_out[0]].shape, strict=True))
        return self.bind(self.stated_by(arguments)).read(arguments)

    def stated_by(self, arguments: Arguments) -> dict[str, Any]:
        """The parameters that a call shows: its plain arguments, and the flags of those that are optional."""
        given = {name: value for name, value in arguments.items() if value is not None}
        switches = (self.parameters.get(self.optional[name]) for name in given.keys() & self.optional.keys())
        flags = {param.name: True for param in switches if param and param.kind == "flag"}
        return flags | {
            param.name: given[param.name] for param in self.params if param.argument and param.name in given
        }

    def shapes(self, p: S) -> dict[str, tuple[int, ...]]:
        """Of the tensor arguments."""
        if self.signature is not Signature:
            return {name: tensor.shape(p.size_of) for name, tensor in p.input_tensors.items()}
        built = next(iter(self.patterns.values())).first_call(p, np.random.default_rng(0))
        return {name: value.shape for name, value in built.items() if isinstance(value, np.ndarray)}

    def outputs(self, problem: Problem[S]) -> tuple[Output, ...]:
        outputs = []
        for name, tensor in problem.params.output_tensors.items():
            shape, checked = (tensor.shape(problem.size_of, padded=padded) for padded in (True, False))
            outputs.append(Output(name, shape, tensor.dtype, checked[0] if checked != shape else None))
        return tuple(outputs)
