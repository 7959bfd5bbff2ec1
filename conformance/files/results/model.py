"""The results file, format 1. Fields are only ever added, and a reader keeps those that it does not know."""

import sys
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 1

Key: TypeAlias = tuple[str, str, str]  # a case's id, the backend and the method

Status: TypeAlias = Literal[
    "passed", "failed", "crashed", "timeout", "error", "not_run", "unexpected_pass", "known_failure",
    "unsupported", "gated", "unavailable",
]  # fmt: skip
STATUSES: tuple[Status, ...] = get_args(Status)
BACKEND_FAULTS: tuple[Status, ...] = ("failed", "crashed", "timeout")
FAILING: tuple[Status, ...] = (*BACKEND_FAULTS, "error", "not_run", "unexpected_pass")
SKIPPED: tuple[Status, ...] = ("unsupported", "gated", "unavailable")
# Values of `check` that say why a case has no verdict: its limits mean nothing, its backend cannot be set up, it
# came with a later `api` than the backend's, or it is too large for the machine.
DECLARATION_CHECK, SETUP_CHECK, API_CHECK, SIZE_CHECK = "declaration", "setup", "api", "size"


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class CaseResult(_Open):
    """One case on one method of one backend."""

    id: str
    backend: str
    method: str = Field(default="", description="Empty if no method claims the case.")
    op: str
    status: Status
    message: str = Field(default="", description="The diagnosis and the evidence, or the reason that it did not run.")
    suite: str = ""
    variant: str = Field(default="", description="The number format or block type.")
    params: dict[str, Any] = Field(default_factory=dict, description="The case's parameters that are set.")
    seed: int = 0
    check: str = Field(default="", description="The check that failed, or came nearest to its limit.")
    share: float | None = Field(
        default=None, description="That check's error over its limit; absent where none is finite."
    )
    relative_error: float | None = Field(
        default=None,
        description="The 2-norm of the error over that of the exact answer, for the worst output; only on dense data, "
        "and not for a quantizer's codes.",
    )
    cause: str = Field(default="", description="Equal for failures that are reported together.")
    mechanism: str = Field(default="", description="The finding that names what the kernel does wrong, if one does.")
    advice: str = Field(default="", description="The declaration that the method was measured to need.")
    symptom: str = Field(default="", description="The kind of failure, which stays the same from seed to seed.")
    ambiguous: bool = Field(default=False, description="The evidence fits other causes too.")
    diagnosis: list[str] = Field(default_factory=list)
    behaviour: str = Field(default="", description="What it does where no standard fixes the answer.")
    conventions: list[str] = Field(
        default_factory=list, description="Where the method declares that it departs from the op's specification."
    )
    not_observed: list[str] = Field(
        default_factory=list, description="Checks that could see nothing, as for a staged backend."
    )
    kernels: list[str] = Field(
        default_factory=list,
        description="The GPU kernels that it launched; after a pass, only those that are new to the method.",
    )
    sanitized: list[str] = Field(default_factory=list, description="The tools of `--sanitize` that watched it.")
    explored: bool = Field(default=False, description="`--explore` drew it, so it is in no suite.")
    error_map: dict[str, Any] | None = None
    replay: str = Field(default="", description="The command that repeats a failure.")
    observed: Status | None = Field(
        default=None, description="The status that a listed case would have had without the list."
    )
    known_reason: str = Field(default="", description="The reason that the list gives.")
    machine: str = Field(default="", description="With remote workers, its key in the environment's `machines`.")
    seconds: float = 0.0

    @property
    def key(self) -> Key:
        return self.id, self.backend, self.method

    def to_json(self) -> dict[str, Any]:
        """Without the optional fields that have their defaults."""
        always = {name: getattr(self, name) for name in ("id", "backend", "method", "op", "status", "message")}
        return always | self.model_dump(mode="json", exclude_defaults=True)


class Brief(NamedTuple):
    """As much of a result as the closing table and the exit status need."""

    id: str
    backend: str
    suite: str
    status: Status
    share: float | None
    message: str
    op: str = ""
    method: str = ""
    explored: bool = False
    check: str = ""
    sanitized: tuple[str, ...] = ()

    @property
    def key(self) -> Key:
        return self.id, self.backend, self.method

    @classmethod
    def of(cls, result: CaseResult) -> "Brief":
        message = result.message if result.status in (*SKIPPED, "not_run") else ""
        backend, suite, message, op, method, check = map(
            sys.intern, (result.backend, result.suite, message, result.op, result.method, result.check)
        )
        more = (op, method, result.explored, check, tuple(result.sanitized))
        return cls(result.id, backend, suite, result.status, result.share, message, *more)


class Diagnosis(_Open):
    """What is wrong with one method, across all its cases of one op."""

    backend: str
    method: str
    op: str
    cause: str = Field(description="The most specific finding.")
    trigger: str = Field(default="", description="What all its failing cases have in common, and few that pass.")
    advice: str = ""
    failed: int
    passed: int
    replay: str = ""

    def __str__(self) -> str:
        where = f"fails only where {self.trigger}" if self.trigger else "fails"
        lines = [f"{self.backend}.{self.method} ({self.op}): {self.cause}"]
        lines += [f"{where}: {self.failed:,} of {self.failed + self.passed:,} cases", self.advice]
        return "\n  ".join(filter(None, [*lines, self.replay and f"repeat with: {self.replay}"]))


class Results(_Open):
    """One run."""

    format: int = FORMAT
    complete: bool = Field(description="False if the run was cut short.")
    environment: dict[str, Any] = Field(default={}, description="The machine, the versions and the run's options.")
    backends: dict[str, dict[str, Any]] = Field(
        default={}, description="Each backend's claims and description, by name."
    )
    diagnoses: list[Diagnosis] = []
    cases: list[CaseResult]
