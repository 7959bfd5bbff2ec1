"""Which kernels to try, and what came of it, as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Selection:
    """Kernels by op, by a regular expression for their `names`, and `only` the "faulty" or the "legal" ones."""

    ops: tuple[str, ...] = ()
    names: str = ""
    only: str | None = None
    profile: str = "quick"


@dataclass
class Outcome:
    """One kernel on one seed.

    Attributes:
        kind: Its kind of fault, or None if it is legal.
        cases: How many cases it was run on.
        failures: For each case that it failed, the id and what was said.
        named: A finding gave its true cause or place.
        misnamed: Causes and advice that were stated and are not true of it.
        upstream: Whether the upstream tests fail it; None if it claims none of their cases.
        share: Its greatest error in a case that it passed, as a share of the limit.
        against_record: 1 or -1 if its diagnosis is better or worse than its shelf records, else 0.
        declined: Why the last case that could not run here did not.
    """

    name: str
    op: str
    kind: str | None
    seed: int
    cases: int = 0
    failures: list[tuple[str, str]] = field(default_factory=list)
    named: bool = False
    misnamed: list[str] = field(default_factory=list)
    upstream: bool | None = None
    share: float = 0.0
    seconds: float = 0.0
    against_record: int = 0
    declined: str = ""

    @property
    def right(self) -> bool:
        """Whether the verdict is the true one. A legal kernel that ran no case has shown nothing."""
        return bool(self.failures) if self.kind else self.cases > 0 and not self.failures

    def held_to_record(self, profile: str) -> bool:
        """The record is of the default run. Other data and other cases bring out other findings."""
        return bool(self.failures) and (self.seed, profile) == (0, "quick")


@dataclass(frozen=True)
class Tally:
    """Counts of kernels. One counts as caught, passed or named only if it was on every seed."""

    faulty: int
    caught: int
    legal: int
    refused: int
    named: int
    misnamed: int
    upstream_tried: int
    upstream_caught: int


def tally(outcomes: Iterable[Outcome]) -> Tally:
    by_kernel: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        by_kernel.setdefault(outcome.name, []).append(outcome)
    faulty = [runs for runs in by_kernel.values() if runs[0].kind]
    legal = [runs for runs in by_kernel.values() if not runs[0].kind]
    return Tally(
        faulty=len(faulty),
        caught=sum(all(run.right for run in runs) for runs in faulty),
        legal=len(legal),
        refused=sum(not all(run.right for run in runs) for runs in legal),
        named=sum(all(run.named for run in runs) for runs in faulty),
        misnamed=sum(any(run.misnamed for run in runs) for runs in faulty),
        upstream_tried=sum(any(run.upstream is not None for run in runs) for runs in faulty),
        upstream_caught=sum(any(run.upstream for run in runs) for runs in faulty),
    )
