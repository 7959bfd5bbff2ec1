"""What a set of runs shows. A certificate states this, and the verifier works it out again."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.cases import BackendInfo, Method
from conformance.cases.precision import precision_class
from conformance.certify.edition import Edition, Entry
from conformance.certify.fitted import KEY, recorded_duties
from conformance.certify.plan import Duty, fresh_plan, main_plan, recorded_backend
from conformance.certify.tiers import Award, award_tiers
from conformance.errors import InputError
from conformance.files.results import SKIPPED, CaseResult, Results, is_inconclusive
from conformance.gating import requires
from conformance.reports.markup import counted, one_line

_COULD_NOT_RUN = ("gated", "unavailable")
_MISSING = "missing results"


@dataclass
class Record:
    """How one method fared.

    Attributes:
        passed: The cases that it passed under seed 0.
        inconclusive: How many it neither passed nor failed under that seed.
        worst: Its greatest error as a share of the limit, under any seed.
        skipped: Why cases that it must pass could not run.
        left_out: Why optional cases did not run.
    """

    method: Method
    passed: list[Entry] = field(default_factory=list)
    fresh: int = 0
    inconclusive: int = 0
    worst: float = 0.0
    failed: int = 0
    skipped: list[CaseResult] = field(default_factory=list)
    left_out: list[CaseResult] = field(default_factory=list)

    @property
    def certified(self) -> bool:
        return bool(self.passed) and not self.failed and not self.skipped

    def add(self, entry: Entry, result: CaseResult) -> None:
        if result.status == "passed":
            self.worst = max(self.worst, result.share or 0.0)
            if result.seed:
                self.fresh += 1
            else:
                self.passed.append(entry)
        elif is_inconclusive(result):
            self.inconclusive += not result.seed
        elif entry.optional and result.status in SKIPPED:
            self.left_out.append(result)
        elif result.status in _COULD_NOT_RUN:
            self.skipped.append(result)
        else:
            self.failed += 1


@dataclass(frozen=True)
class Assessment:
    """`runs` are the one under seed 0 and then those under fresh seeds. With any objection nothing is certified."""

    edition: Edition
    runs: Sequence[Results]
    backend: BackendInfo
    records: list[Record]
    objections: list[str]
    whole: bool

    @property
    def described(self) -> dict[str, Any]:
        return self.runs[0].backends[self.backend.name]

    @property
    def seeds(self) -> list[int]:
        return [run.environment["seed"] for run in self.runs]

    @property
    def certified(self) -> list[Record]:
        return [] if self.objections else [record for record in self.records if record.certified]

    @property
    def awards(self) -> list[Award]:
        return award_tiers(self.edition, (record.method for record in self.certified))


def assess(edition: Edition, runs: Sequence[Results]) -> Assessment:
    """Raises `InputError` if the runs do not say whose they are."""
    backend, fitted = _claims_of(edition, runs)
    duties = [*main_plan(edition, backend), *fitted]
    plans = [duties, *[fresh_plan(edition, duties)] * (len(runs) - 1)]
    records = [Record(method) for method in backend.methods]
    objections = list(_seed_objections(edition, runs))
    if edition.fitting:
        reached, ops = {(duty.key[1], duty.entry.op) for duty in duties}, {entry.op for entry in edition.cases}
        idle = [each for each in backend.methods if each.op in ops and (each.name, each.op) not in reached]
        objections += [f"no case can reach {each.name} ({each.op}); `conformance list` says why" for each in idle]
    faults: dict[str, list[str]] = defaultdict(list)
    for run, plan in zip(runs, plans, strict=True):
        for fault, case_id in _faults(run, plan, backend.name, records):
            faults[fault].append(f"{case_id} under seed {run.environment['seed']}")
    objections += [f"{fault}: {counted(len(ids), 'case')}, such as {ids[0]}" for fault, ids in faults.items()]
    facts = {**runs[0].environment["facts"], **runs[0].backends[backend.name].get("facts", {})}
    if any(record.passed or record.failed or record.inconclusive for record in records):
        objections += filter(None, map(_precision_objection, records))
        objections += filter(None, (_skip_objection(record, facts) for record in records))
    elif not objections:
        reasons = (result.message for record in records for result in record.skipped + record.left_out)
        objections.append(f"nothing ran: {next(reasons, 'no case of the edition meets its claims')}")
    whole = not any(fault.startswith(_MISSING) for fault in faults)
    return Assessment(edition, runs, backend, records, [one_line(objection) for objection in objections], whole)


def _claims_of(edition: Edition, runs: Sequence[Results]) -> tuple[BackendInfo, list[Duty]]:
    """The backend, and the cases that were fitted to it."""
    try:
        ((name, described),) = runs[0].backends.items()
        if any(run.backends != runs[0].backends for run in runs):
            raise ValueError("its runs describe different backends")
        environment = runs[0].environment
        tables = [environment["facts"], environment["versions"]]
        tables += [described.get("facts", {}), described.get("description", {})]
        if not all(isinstance(table, dict) for table in tables):
            raise TypeError("facts, versions and descriptions are mappings")
        if not all(type(run.environment["seed"]) is int for run in runs):
            raise TypeError("seeds are whole numbers")
        backend = recorded_backend(name, described)
        return backend, list(recorded_duties(environment[KEY] if edition.fitting else (), backend))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"its record of the backend cannot be read: {type(error).__name__}: {error}") from None


def _seed_objections(edition: Edition, runs: Sequence[Results]) -> Iterator[str]:
    seeds, wanted = [run.environment["seed"] for run in runs], edition.rules.fresh_seeds
    if seeds[0] != 0 or len(set(seeds)) != len(seeds) or len(seeds) != 1 + wanted:
        yield f"the edition asks for seed 0 and {counted(wanted, 'fresh seed')}, and the runs have the seeds {seeds}"
    if not all(run.complete for run in runs):
        yield "a run was cut short"


def _faults(run: Results, plan: list[Duty], backend: str, records: list[Record]) -> Iterator[tuple[str, str]]:
    """Enter each result in its method's record, and yield what is wrong with it, and its id."""
    results = {(result.id, result.method): result for result in run.cases}
    for (case_id, _), count in Counter((result.id, result.method) for result in run.cases).items():
        if count > 1:
            yield "more than one result", case_id
    for duty in plan:
        entry, method, result = duty.entry, duty.method, results.pop(duty.key, None)
        who = f"{method.name} ({method.op})" if method else "no method"
        if result is None:
            yield f"{_MISSING} of {who}" if method else _MISSING, entry.id
        elif (result.backend, result.op, result.seed) != (backend, entry.op, run.environment["seed"]):
            yield "results of another backend, op or seed", entry.id
        elif method is None:
            if result.status != "unsupported":
                yield f"{result.status}, though no method claims it", entry.id
        elif result.status == "passed" and not (result.share is not None and 0 <= result.share <= 1):
            yield f"{who} is marked as passed with an error over its limit", entry.id
        else:
            record = records[method.key]
            failed = record.failed
            record.add(entry, result)
            if record.failed > failed:
                yield f"{who} {result.status}" + (f" ({result.cause})" if result.cause else ""), entry.id
    for case_id, _ in results:
        yield "results that the edition and the claims do not call for", case_id


def _precision_objection(record: Record) -> str | None:
    """The classes are this release's, since no edition's certificate can rest on limits that mean nothing."""
    method, who = record.method, f"{record.method.name} ({record.method.op})"
    if (record.passed or record.failed) and precision_class(method.numerics, method.op) is None:
        return f"{who} has no precision class: {method.numerics!r} is looser than each"
    if record.inconclusive and record.inconclusive >= len(record.passed):
        return f"{who} is inconclusive in {counted(record.inconclusive, 'case')}, and passes no more than that"
    return None


def _skip_objection(record: Record, facts: dict[str, Any]) -> str | None:
    """A method may be left out whole, and only because of its own `requires`."""
    if not record.skipped:
        return None
    method, first = record.method, record.skipped[0]
    if not (record.passed or record.fresh) and method.requires:
        lacks_hardware = requires.parse(method.requires).unmet(facts, None) is not None
        if lacks_hardware or all(result.status == "unavailable" for result in record.skipped):
            return None
    return (
        f"{method.name} ({method.op}) did not run {counted(len(record.skipped), 'case')} that it claims, "
        f"such as {first.id}, which is {first.status}: {first.message}"
    )
