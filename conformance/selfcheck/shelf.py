"""How a kernel is entered in the catalogue."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from conformance.api import Backend, implements
from conformance.executors.inspection import named_arguments
from conformance.ops import get_op

# The kinds of fault that real kernels have had. docs/verdicts.md describes them.
Kind: TypeAlias = Literal[
    "saturation", "zero", "rounding", "codes", "scale", "fnuz", "tails", "strides", "packing",
    "factor", "narrow", "memory", "mask", "sentinel", "index", "race", "names", "shards",
]  # fmt: skip
Run: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Kernel:
    """One entry of the catalogue.

    Attributes:
        run: A function of the op's arguments that it names, or a whole `Backend`.
        kind: Its kind of fault, or None if it is legal.
        says: A regular expression for the findings that are true of its cause or its place.
        profile: The smallest profile that must fail it.
        without: Optional arguments that it does not take.
        declaration: The keywords of `implements`.
    """

    name: str
    op: str
    run: Run
    kind: Kind | None = None
    says: str = ""
    profile: str = "quick"
    without: Sequence[str] = ()
    declaration: Mapping[str, Any] = field(default_factory=dict)

    def backend(self) -> type[Backend]:
        if isinstance(self.run, type) and issubclass(self.run, Backend):
            return self.run
        op, run = get_op(self.op), self.run
        known = (*op.arguments, *op.optional)
        named, takes_all = named_arguments(run)
        passed = [name for name in known if takes_all or name in named]

        def kernel(self: Backend, **arguments: Any) -> Any:
            return run(**{name: arguments.get(name) for name in passed})

        names = ["self", *(name for name in passed if name not in self.without)]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        kernel.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return type(self.name, (Backend,), {"kernel": implements(self.op, **self.declaration)(kernel)})


class Shelf:
    """The kernels of one op. Further keywords of `legal` and `faulty` go to `implements`."""

    def __init__(self, op: str, **shared: Any) -> None:
        self.op, self._shared = op, shared
        self.kernels: dict[str, Kernel] = {}

    def legal(self, name: str, run: Run, *, without: Sequence[str] = (), **declaration: Any) -> None:
        """A kernel that no case may fail."""
        self._add(Kernel(f"{self.op}_{name}", self.op, run, without=without, declaration=self._shared | declaration))

    def faulty(
        self,
        name: str,
        kind: Kind,
        says: str,
        run: Run,
        *,
        profile: str = "quick",
        without: Sequence[str] = (),
        **declaration: Any,
    ) -> None:
        """A kernel that some case must fail."""
        self._add(Kernel(f"{self.op}_{name}", self.op, run, kind, says, profile, without, self._shared | declaration))

    def of_kind(self, kind: Kind) -> Callable[..., None]:
        """`faulty`, for a run of kernels with one kind of fault."""
        return lambda name, *rest, **keywords: self.faulty(name, kind, *rest, **keywords)

    def _add(self, kernel: Kernel) -> None:
        if self.kernels.setdefault(kernel.name, kernel) is not kernel:
            raise ValueError(f"two kernels are named {kernel.name}")
