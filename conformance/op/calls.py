"""The callback through which checks reach a backend, and what comes back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from conformance.api import Unavailable
from conformance.formats import Array

Arguments: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = tuple[Array, ...]

# What guard bands and fresh buffers are filled with, byte by byte: NaN, then a huge finite number,
# because `fmax` hides NaN.
POISONS = {"nan": 0xFF, "huge": 0x7B}


@dataclass(frozen=True)
class Output:
    """What one returned tensor must be. Only its first `rows` rows are checked, if that is set."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    rows: int | None = None


@dataclass(frozen=True)
class Tiling:
    """`count` copies of some arguments, each along its axis, which with the outputs take up `bytes`.

    The report lists (index, outputs) for the first tile and for a few that differ from it.
    """

    arguments: Mapping[str, int]
    output_axes: tuple[int, ...]
    count: int
    bytes: int


@dataclass(frozen=True)
class Sweep:
    """As `x`, the float32 values whose bit patterns are `bits`, a tensor of `shape` at a time.

    The report is the first pattern and the code of each run of equal codes, and the pattern after the last run.
    """

    bits: range
    shape: tuple[int, int]


@dataclass(frozen=True)
class Repetition:
    """Unit i of an axis at full size is unit `sources[i]` of the sample, which has `units`.

    Attributes:
        arguments: For each argument that has the axis, where it lies and its full length. The others are shared.
        outputs: The same for the outputs.
        ids: The arguments whose values name entries of this axis.
    """

    units: int
    sources: Array
    arguments: Mapping[str, tuple[int, int]]
    outputs: Mapping[str, tuple[int, int]]
    ids: tuple[str, ...]


@dataclass(frozen=True)
class Copies:
    """The arguments are a sample, repeated to a full size of about `bytes`. The reply is cut back to the sample's.

    Attributes:
        separable: The limits of an output's element do not hang on the other outputs.
    """

    repetitions: tuple[Repetition, ...]
    outputs: tuple[Output, ...]
    separable: bool
    bytes: int


@dataclass(frozen=True)
class Sequel:
    """The call comes after one on the `earlier` arguments, in a way that `CALL_SEQUENCES` names."""

    kind: str
    earlier: Arguments


@dataclass(frozen=True)
class Burst:
    """`count` calls on the same tensors, half of them contended, with no guard checked between them."""

    count: int


@dataclass(frozen=True)
class Fence:
    """The call's tensors have unmapped pages at one `side`. The reply has no outputs.

    Attributes:
        alignment: Of a tensor, in bytes, if its element needs no more. Fewer than that lie between it and those pages.
        soft: The pages are mapped by an access, which the reply reports. Otherwise that is a crash.
        only: The one argument, or `BUFFER`, whose pages are unmapped.
    """

    BUFFER: ClassVar[str] = "a buffer that it allocates"

    side: Literal["start", "end"]
    alignment: int = 64
    soft: bool = False
    only: str | None = None

    def fault(self, name: str) -> str:
        return f"reads {'past the end' if self.side == 'end' else 'before the start'} of {name}"


@dataclass(frozen=True)
class Call:
    """One call of a method.

    Attributes:
        arguments: The op's arguments: arrays and plain values, with dtypes as strings.
        poison: A key of `POISONS`.
        layouts: For each argument that is not to be contiguous and aligned, its layout.
        driver: What makes the reply next to the device, in place of the plain call. A function is given the host,
            the method's key and the call.
        traced: The reply is to name the GPU kernels that the method launches.
        contended: On a GPU, it finds the caches cold and another stream at work.
    """

    arguments: Arguments
    poison: str = "nan"
    layouts: Mapping[str, str] = field(default_factory=dict)
    driver: "Tiling | Sweep | Copies | Sequel | Burst | Fence | Callable[[Any, int, Call], Reply] | None" = None
    traced: bool = False
    contended: bool = False


@dataclass(frozen=True)
class Reply:
    """A call's outputs on the host, and the faults that were seen around it, such as a broken guard."""

    outputs: Outputs = ()
    faults: tuple[str, ...] = ()
    report: Any = None  # what a driver adds
    overran: bool = False  # it wrote outside a tensor, and may have reached more than the guard
    copies: tuple[Outputs, ...] = ()  # those of a burst's other calls; or copies of the result that differ
    kernels: tuple[str, ...] = ()


Caller: TypeAlias = Callable[[Call], Reply]


class Refuted(Exception):
    """The backend did something that fails the case at once.

    `cause` is the same for every case that the fault shows in; `detail` is this case's evidence.
    """

    def __init__(self, check: str, cause: str, detail: str = "") -> None:
        super().__init__(check, cause, detail)
        self.check, self.cause, self.detail = check, cause, detail


class OutOfMemory(Refuted):
    """It raised because memory ran out."""


class TooLarge(Unavailable):
    """A case does not fit into the memory of the backend's device."""
