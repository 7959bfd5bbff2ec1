"""How a kernel is entered in the catalogue."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from conformance.api import Backend, Numerics, implements
from conformance.executors.inspection import named_arguments
from conformance.ops import get_op

# The kinds of fault that real kernels have had. docs/verdicts.md describes them.
Kind: TypeAlias = Literal[
    "saturation", "zero", "rounding", "codes", "scale", "fnuz", "tails", "strides", "packing",
    "factor", "narrow", "memory", "mask", "sentinel", "index", "race", "names", "shards",
]  # fmt: skip
Run: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Declared:
    """A kernel that brings keywords of `implements`, and `without`, to its entry. The entry's own keywords win."""

    declaration: Mapping[str, Any] = field(default_factory=dict, kw_only=True, compare=False)
    without: Sequence[str] = field(default=(), kw_only=True, compare=False)


@dataclass(frozen=True)
class Kernel:
    """One entry of the catalogue.

    Attributes:
        run: A function of the op's arguments that it names, or a whole `Backend`.
        kind: Its kind of fault, or None if it is legal.
        says: A regular expression for the findings that state its own cause or its true place, and no other.
        profile: The smallest profile that must fail it.
        without: Optional arguments that it does not take.
        declaration: The keywords of `implements`, and its backend's `api`.
        legal_under: If its only fault is arithmetic that it does not declare, the declaration that it should give.
        undiagnosed: The record: no finding states its cause or place.
        misdiagnosed: The record: some finding gives it a wrong cause.
    """

    name: str
    op: str
    run: Run
    kind: Kind | None = None
    says: str = ""
    profile: str = "quick"
    without: Sequence[str] = ()
    declaration: Mapping[str, Any] = field(default_factory=dict)
    legal_under: Numerics | None = None
    undiagnosed: bool = False
    misdiagnosed: bool = False

    def backend(self) -> type[Backend]:
        if isinstance(self.run, type) and issubclass(self.run, Backend):
            return self.run
        op, run = get_op(self.op), self.run
        known = (*op.arguments, *op.optional)
        named, takes_all = named_arguments(run)
        declaration = dict(self.declaration)
        api = declaration.pop("api", 1)
        later = op.later_than(api)
        passed = [name for name in known if (takes_all and name not in later) or name in named]

        def kernel(self: Backend, **arguments: Any) -> Any:
            return run(**{name: arguments.get(name) for name in passed})

        names = ["self", *(name for name in passed if name not in self.without)]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        kernel.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return type(self.name, (Backend,), {"api": api, "kernel": implements(self.op, **declaration)(kernel)})


class Shelf:
    """The kernels of one op.

    Further keywords of `legal` and `faulty` go to `implements`. As in a case id, a choice can stand without its
    parameter: `on="e5m2 token group"` claims `format=["e5m2"], granularity=["token", "group"]`. It goes to the first
    parameter that has it.
    """

    def __init__(self, op: str, **shared: Any) -> None:
        self.op, self._shared = op, shared
        self.kernels: dict[str, Kernel] = {}

    def legal(self, name: str, run: Run, *, without: Sequence[str] = (), **declaration: Any) -> None:
        """A kernel that no case may fail."""
        self._add(Kernel(f"{self.op}_{name}", self.op, run, without=without, declaration=self._claims(**declaration)))

    def faulty(
        self,
        name: str,
        kind: Kind,
        says: str,
        run: Run,
        *,
        profile: str = "quick",
        without: Sequence[str] = (),
        legal_under: Numerics | None = None,
        **declaration: Any,
    ) -> None:
        """A kernel that some case must fail."""
        declared = self._claims(**declaration)
        self._add(Kernel(f"{self.op}_{name}", self.op, run, kind, says, profile, without, declared, legal_under))

    def of_kind(self, kind: Kind) -> Callable[..., None]:
        """`faulty`, for a run of kernels with one kind of fault."""
        return lambda name, *rest, **keywords: self.faulty(name, kind, *rest, **keywords)

    def record(self, *, undiagnosed: str = "", misdiagnosed: str = "") -> None:
        """The faults, by name, on which the diagnosis falls short. Selfcheck fails if it does on any other."""
        for name in (f"{self.op}_{short}" for short in undiagnosed.split()):
            self.kernels[name] = replace(self.kernels[name], undiagnosed=True)
        for name in (f"{self.op}_{short}" for short in misdiagnosed.split()):
            self.kernels[name] = replace(self.kernels[name], misdiagnosed=True)

    def _claims(self, on: str = "", **declaration: Any) -> dict[str, Any]:
        chosen: dict[str, list[str]] = {}
        for choice in on.split():
            owners = [name for name, param in get_op(self.op).parameters.items() if choice in param.choices]
            if not owners:
                raise ValueError(f"{choice!r} is a choice of no parameter of {self.op}")
            chosen.setdefault(owners[0], []).append(choice)
        return chosen | declaration

    def _add(self, kernel: Kernel) -> None:
        brought = kernel.run if isinstance(kernel.run, Declared) else Declared()
        declaration = {**self._shared, **brought.declaration, **kernel.declaration}
        kernel = replace(kernel, declaration=declaration, without=kernel.without or brought.without)
        if self.kernels.setdefault(kernel.name, kernel) is not kernel:
            raise ValueError(f"two kernels are named {kernel.name}")
