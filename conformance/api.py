"""What a backend's author imports. Nothing here loads torch or numpy."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from conformance.errors import InputError, suggest

API_VERSION = 2

_Method = TypeVar("_Method", bound=Callable[..., Any])
_WIDE = ("float32", "float16", "bfloat16")
# By module and class, the names that `implements` has met in the body of a class that is not yet a backend's.
_MARKED: dict[tuple[str, str], list[str]] = {}
_FP8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
INPUT = "input"
_CONVENTIONS = {
    "ties": "rounds ties away from zero",
    "amax_bits": "rounds amax to {} mantissa bits for its MX scale",
    "e8m0_zero": "takes the MX scale code 0 for zero",
    "zero_scale": "writes {} for a block scale of zero",
    "finite_empty_parts": "needs a finite output for an empty part",
    "finite_unused_slots": "needs finite values in a cache's unused slots",
}


class Unavailable(Exception):
    """Raised by `Backend.setup` when a library, driver or model is missing."""


@dataclass(frozen=True)
class Numerics:
    """The arithmetic that a kernel uses. Every limit is derived from it; none is stated directly.

    Attributes:
        intermediates: The narrowest type that a weight, scale or stage result is rounded to; or "input", its dtype.
        activation_block: Activations are quantized in blocks this long; 2**20 for one scale a token.
        operands: 16-bit inputs are first rounded to this FP8 format.
        probabilities: The type of the softmax weights; or "input".
        accumulator_bits: Significant bits of a truncating accumulator; Hopper's FP8 path has 14.
        promote_every: After how many products that accumulator is added into float32.
        min_scale: A floor on dynamic scales.
        fp8_max: 224 where that stands in for e4m3fnuz's 240.
        flush_subnormals: Subnormal inputs and results may become zero.
        deterministic: The same call gives the same bits.
        split_k: A sum is formed in up to this many parts, each stored as `intermediates`.
        normalized_probabilities: Softmax weights are divided by their sum before they are rounded.
        full_range: A symmetric integer scale is amax over 127.5 or 7.5, not over 127 or 7.
        batch_invariant: A token's bits depend neither on its neighbours nor on their number. This widens no limit.
        offsets: A zero point z is folded into an offset `(8 - z) * scale`, which is stored as this type.
        zero_point_first: A quantizer rounds `x / scale + zero_point`, a sum of the type `intermediates`.
        bias_after_rounding: The bias is added to a product that is already rounded to the output's type.
        ties: A quantizer rounds a tie to the "even" code, or "away" from zero.
        amax_bits: The MX scale rule `even` rounds amax to this many mantissa bits, and not to the elements'.
        e8m0_zero: The MX scale code 0 stands for zero, and not for 2^-127.
        zero_scale: What stands in the place of an NVFP4 block scale of zero.
        finite_empty_parts: In a merge, the output of a part without keys must be finite.
        activation_format: What those blocks are quantized to: int8, or an FP8 format.
        finite_unused_slots: In a paged cache, the slots that no key has must be finite.
        accumulator_rounds: The narrow accumulator rounds to nearest, as float16's 11 bits do.
    """

    intermediates: str = "float32"
    activation_block: int | None = None
    operands: str | None = None
    probabilities: str = "float32"
    accumulator_bits: int = 24
    promote_every: int | None = None
    min_scale: float = 0.0
    fp8_max: float | None = None
    flush_subnormals: bool = False
    deterministic: bool = True
    split_k: int | None = None
    normalized_probabilities: bool = False
    full_range: bool = False
    batch_invariant: bool = False
    offsets: str | None = None
    zero_point_first: bool = False
    bias_after_rounding: bool = False
    ties: str = "even"
    amax_bits: int | None = None
    e8m0_zero: bool = False
    zero_scale: float | None = None
    finite_empty_parts: bool = False
    activation_format: str = "int8"
    finite_unused_slots: bool = False
    accumulator_rounds: bool = False

    def __post_init__(self) -> None:
        self._choose("intermediates", (*_WIDE, INPUT))
        self._choose("probabilities", (*_WIDE, *_FP8, INPUT))
        self._choose("ties", ("even", "away"))
        if self.offsets is not None:
            self._choose("offsets", _WIDE[1:])
        if self.amax_bits is not None:
            self._count("amax_bits", 0, 3)
        if self.zero_scale is not None and not (
            isinstance(self.zero_scale, int | float) and 0 < self.zero_scale <= 448
        ):
            raise InputError(f"Numerics: zero_scale must be above 0 and at most 448, not {self.zero_scale!r}")
        if self.operands is not None:
            self._choose("operands", _FP8)
        self._choose("activation_format", ("int8", *_FP8))
        if self.activation_block is not None or self.activation_format != "int8":
            self._count("activation_block", 1, 1 << 20)
        if self.promote_every is not None:
            self._count("promote_every", 1, 1 << 20)
        if self.split_k is not None:
            self._count("split_k", 1, 256)
        self._count("accumulator_bits", 2, 53)
        if not (isinstance(self.min_scale, int | float) and 0 <= self.min_scale < math.inf):
            raise InputError(f"Numerics: min_scale must be a finite number >= 0, not {self.min_scale!r}")
        if self.batch_invariant and not self.deterministic:
            raise InputError("Numerics: a kernel that is batch_invariant is deterministic too")
        if self.fp8_max not in (None, 224, 240):
            raise InputError(f"Numerics: fp8_max is e4m3fnuz's maximum, 224 or 240, not {self.fp8_max!r}")

    def _choose(self, field: str, choices: Sequence[str]) -> None:
        name = str(getattr(self, field)).removeprefix("torch.").removeprefix("float8_")
        if name not in choices:
            raise InputError(f"Numerics: {field} cannot be {name!r}; {suggest(name, choices)}")
        object.__setattr__(self, field, name)

    def _count(self, field: str, least: int, most: int) -> None:
        value = getattr(self, field)
        if not isinstance(value, int) or not least <= value <= most:
            raise InputError(f"Numerics: {field} must be a whole number from {least} to {most}, not {value!r}")

    def declared(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def conventions(self) -> list[str]:
        """Where it departs from an op's specification, in plain words."""
        return [_CONVENTIONS[name].format(value) for name, value in self.declared().items() if name in _CONVENTIONS]

    def on(self, dtype: str) -> Numerics:
        """With a dtype in the place of "input". Nothing is computed in FP8, so that gives float32."""
        own: dict[str, Any] = {
            name: dtype if dtype in _WIDE else _WIDE[0] for name, value in self.declared().items() if value == INPUT
        }
        return dataclasses.replace(self, **own)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.declared().items())
        return f"Numerics({fields})".replace("'", '"')


@dataclass(frozen=True)
class Declaration:
    """One use of `implements`, as written. It is checked against the op when the backend is loaded."""

    op: str
    claims: Mapping[str, Any]
    numerics: Numerics
    requires: str | None
    where: str | None
    layouts: Sequence[str] | None
    prepare: Callable[..., Mapping[str, Any]] | str | None
    padding: Mapping[str, int] | None = None
    returns_workspace: bool = False


def implements(
    op: str,
    /,
    *,
    numerics: Numerics | None = None,
    requires: str | None = None,
    where: str | None = None,
    layouts: Sequence[str] | None = None,
    prepare: Callable[..., Mapping[str, Any]] | str | None = None,
    padding: Mapping[str, int] | None = None,
    returns_workspace: bool = False,
    **claims: Any,
) -> Callable[[_Method], _Method]:
    """Mark a method as an implementation of `op`. What is not narrowed here is claimed.

    Args:
        op: The op's name. Stack the decorator to serve several ops with one method.
        numerics: The kernel's arithmetic; float32 throughout if left out.
        requires: Hardware and software that the method needs, such as `"sm>=89"`.
        where: A condition on the op's dimensions, such as `"k % 128 == 0"`.
        layouts: Those that it accepts out of `contiguous`, `strided` and `unaligned`.
        prepare: An untimed function or method that takes the arguments it names and returns a
            dict of replacements, to repack weights.
        padding: For an argument, how many bytes after its end the kernel may read. They hold zeros.
        returns_workspace: Its results lie in its own memory, which its next call may overwrite.
        **claims: For a plain argument or `dtype`, the list of values that it accepts.
    """
    if not isinstance(op, str):
        raise InputError('implements needs the name of an op, as in @implements("fp8_quant")')
    if not isinstance(numerics, Numerics | None):
        raise InputError(f"{op}: numerics must be a Numerics, not {type(numerics).__name__}")
    declaration = Declaration(
        op, claims, numerics or Numerics(), requires, where, layouts, prepare, padding, returns_workspace
    )

    def mark(method: _Method) -> _Method:
        earlier = getattr(method, "conformance_declarations", ())
        method.conformance_declarations = (declaration, *earlier)  # type: ignore[attr-defined]
        owner, _, name = getattr(method, "__qualname__", "").rpartition(".")
        if not earlier:
            _MARKED.setdefault((getattr(method, "__module__", ""), owner), []).append(name)
        return method

    return mark


class Backend:
    """A set of kernels under test. It lives in a worker process, where all its hooks run.

    Attributes:
        name: Its name in results; the class's name if left out.
        device: The torch device that its arguments are put on.
        arrays: `"numpy"` to be called with host arrays in place of torch tensors.
        api: The interface version that its claims were written against.
        env: Environment variables, set before `setup`.
        max_workers: How many processes may hold this backend at once.
        staged: It copies to a device of its own, so memory and stride checks observe nothing.
    """

    name: str = "Backend"
    device: str = "cpu"
    arrays: str = "torch"
    api: int = 1
    env: Mapping[str, str] = {}
    max_workers: int | None = None
    staged: bool = False

    conformance_allocate: Callable[[Sequence[int], Any], Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__
        for base in cls.__mro__:
            if marked := _MARKED.pop((base.__module__, base.__qualname__), None):
                base.conformance_marked = marked  # type: ignore[attr-defined]

    def setup(self) -> None:
        """Load libraries, once per worker. Raise `Unavailable` if one is missing."""

    def teardown(self) -> None:
        """Release what `setup` took."""

    def before_case(self) -> None:
        """Called before the first call of each case."""

    def after_case(self) -> None:
        """Called after the last call of each case."""

    def synchronize(self) -> None:
        """Wait for work that torch does not know of. Called after each call."""

    def facts(self) -> Mapping[str, Any]:
        """Hardware facts for `requires`, such as `{"acme.gen": 3}`."""
        return {}

    def describe(self) -> Mapping[str, Any]:
        """Device, driver and library versions, for results and certificates."""
        return {}

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        """An uninitialized buffer on the backend's device: poisoned and guarded when under test."""
        if self.conformance_allocate is not None:
            return self.conformance_allocate(shape, dtype)
        if self.arrays == "numpy":
            import numpy

            return numpy.empty(shape, dtype)
        import torch

        return torch.empty(shape, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype, device=self.device)
