"""What changed between two runs, as Markdown for a pull request."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from conformance.files.results import BACKEND_FAULTS, FAILING, Results
from conformance.files.results.slim import SlimCase, SlimRun
from conformance.files.results.symptoms import is_alike
from conformance.reports.markup import code, counted, markdown, markdown_table, one_line, percent
from conformance.reports.records import methods, pairs

# An error creeps if it ends above this share of its limit, and has grown by this factor.
CREEP_SHARE, CREEP_GROWTH = 0.5, 1.25

TITLES = {
    "regression": "Regressions",
    "other": "Failing in a new way",
    "dropped": "Dropped claims",
    "lost": "Passed before, and did not run now",
    "listed": "New known failures",
    "creep": "Errors creeping toward their limits",
    "fix": "Fixes",
    "new": "Newly passing",
}
_FAILS = ("regression", "other", "dropped", "lost")
_WRONG = (*BACKEND_FAULTS, "known_failure")
_WORST_FIRST = (*FAILING, "known_failure", "passed", "unavailable", "gated", "unsupported")
_MOST_ROWS, _MOST_CHARACTERS = 20, 160


@dataclass(frozen=True)
class Change:
    """One case on one backend. A side is None where the run does not have it."""

    old: SlimCase | None
    new: SlimCase | None

    @property
    def case(self) -> SlimCase:
        found = self.new or self.old
        assert found is not None
        return found


@dataclass
class Changes:
    """`cases` are by the keys of `TITLES`. `declarations` are lines of Markdown about changed `Numerics`."""

    cases: dict[str, list[Change]] = field(default_factory=lambda: defaultdict(list))
    declarations: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cut_short: bool = False

    def regressed(self, *, allow_dropped: bool = False) -> bool:
        return self.cut_short or any(self.cases.get(kind) for kind in _FAILS[: 2 if allow_dropped else None])


def compare(earlier: Sequence[Results | SlimRun], later: Sequence[Results | SlimRun]) -> Changes:
    """Each side is the runs of one file. Methods are matched by name, so that one cannot hide behind another."""
    old, new = ([SlimRun.of(run) if isinstance(run, Results) else run for run in side] for side in (earlier, later))
    changes = Changes(cut_short=not all(run.head.complete for run in new))
    before, after = _by_case(old), _by_case(new)
    for key in sorted(before.keys() | after.keys()):
        for change in _matched(before.pop(key, {}), after.pop(key, {})):
            if kind := _kind(change):
                changes.cases[kind].append(change)
    changes.declarations = list(_declarations(old[0].head, new[0].head))
    changes.warnings = ["The new run is incomplete."] * changes.cut_short
    for option in ("profile", "seed", "edition", "filters", "shard"):
        was, now = old[0].head.environment.get(option), new[0].head.environment.get(option)
        if was != now:
            changes.warnings.append(f"The runs differ in {option}: {was} and {now}.")
    return changes


def _worst(results: Iterable[SlimCase]) -> SlimCase | None:
    return min(results, key=lambda result: _WORST_FIRST.index(result.status), default=None)


def _by_case(runs: Sequence[SlimRun]) -> dict[tuple[str, str], dict[str, SlimCase]]:
    cases: dict[tuple[str, str], dict[str, SlimCase]] = defaultdict(dict)
    for result in (result for run in runs for result in run.cases):
        methods = cases[result.backend, result.id]
        other = methods.get(result.method)
        methods[result.method] = (other and _worst([other, result])) or result
    return cases


def _matched(before: dict[str, SlimCase], after: dict[str, SlimCase]) -> Iterator[Change]:
    """A method that only one side has is taken to have been renamed, if the other side has one of its own."""
    yield from (Change(before[name], after[name]) for name in before if name in after)
    gone = [result for name, result in before.items() if name not in after]
    come = [result for name, result in after.items() if name not in before]
    yield from (Change(_worst(gone), result) for result in come)
    for result in () if come else gone:
        dropped = result._replace(status="unsupported", cause="", message="this method no longer claims it")
        yield Change(result, dropped if after else None)


def _kind(change: Change) -> str | None:
    old, new = change.old, change.new
    was, now = old.status if old else None, new.status if new else None
    if now == "unexpected_pass":
        return "fix" if was in _WRONG else None
    if old and new and old.symptom and new.symptom and not is_alike(old.symptom, new.symptom):
        return "other"
    if now in FAILING:
        return None if was in BACKEND_FAULTS or was == now else "regression"
    if now == "known_failure":
        return "regression" if was in ("passed", "unexpected_pass") else None if was in _WRONG else "listed"
    if now == "unsupported":
        return "dropped" if was not in (None, "unsupported") else None
    if now != "passed":
        return "lost" if was == "passed" else None
    if was != "passed":
        return "fix" if was in _WRONG else None if was == "unexpected_pass" else "new"
    assert old is not None and new is not None
    share = new.share or 0.0
    return "creep" if share > CREEP_SHARE and share > CREEP_GROWTH * (old.share or 0.0) else None


def _declarations(old: Results, new: Results) -> Iterator[str]:
    def declared(run: Results) -> dict[tuple[str, str, str], list[str]]:
        found = defaultdict(list)
        for backend, described in run.backends.items():
            for method in methods(described):
                numerics = f"Numerics({pairs(method.get('numerics'), '=')})"
                found[backend, str(method.get("op")), str(method.get("name"))].append(numerics)
        return found

    before = declared(old)
    for key, now in declared(new).items():
        if key in before and set(before[key]) != set(now):
            was, has = (code(" and ".join(dict.fromkeys(side))) for side in (before[key], now))
            yield f"- {markdown(f'{key[0]}.{key[2]} ({key[1]})')}: {was} → {has}"


def to_markdown(changes: Changes) -> str:
    """Cases with one cause share a row, and rows are capped, so that it fits in a comment."""
    kinds = [kind for kind in TITLES if changes.cases.get(kind)]
    regressions = sum(len(changes.cases.get(kind, ())) for kind in _FAILS[:2])
    parts = [f"## Conformance: {counted(regressions, 'regression') if regressions else _headline(changes)}"]
    parts += [f"> {markdown(warning)}" for warning in changes.warnings]
    for kind in kinds:
        parts += [f"### {TITLES[kind]} ({len(changes.cases[kind]):,})", *_section(kind, changes.cases[kind])]
    if changes.declarations:
        parts += [
            "### Declared arithmetic changed, and the limits with it",
            "\n".join(changes.declarations[:_MOST_ROWS]),
        ]
    if not kinds and not changes.declarations:
        parts.append("No case changed.")
    return "\n\n".join(parts) + "\n"


def _headline(changes: Changes) -> str:
    return "less is shown to work than before" if changes.regressed() else "no regressions"


def _section(kind: str, changes: list[Change]) -> Iterator[str]:
    if kind == "creep":
        changes = sorted(changes, key=lambda change: -(change.case.share or 0.0))
    groups: dict[tuple[str, ...], list[Change]] = defaultdict(list)
    for change in changes:
        case, sides = change.case, (change.old, change.new)
        who = ".".join(filter(None, [case.backend, case.method or (change.old.method if change.old else "")]))
        why = (case.cause or case.message) if change.new else ""
        groups[who, case.op, " → ".join(side.status if side else "absent" for side in sides), why].append(change)
    rows = []
    for (who, op, statuses, why), group in list(groups.items())[:_MOST_ROWS]:
        old, case = group[0].old, group[0].case
        if kind == "creep" and old is not None:
            statuses, why = f"{percent(old.share or 0.0)} → {percent(case.share or 0.0)} of the limit", case.check
        elif group[0].new:
            why = case.message.partition("\n")[0] or why
        texts = [markdown(one_line(text)[:_MOST_CHARACTERS]) for text in (who, op, statuses, why)]
        rows.append([*texts[:2], f"{len(group):,}", *texts[2:], code(case.id[:_MOST_CHARACTERS])])
    yield markdown_table(["Method", "Op", "Cases", "Change", "Why", "Such as"], rows)
    if len(groups) > _MOST_ROWS:
        yield f"And {counted(len(groups) - _MOST_ROWS, 'more row')}."
    if kind == "regression" and (replay := next((change.case.replay for change in changes if change.case.replay), "")):
        yield f"Repeat one with {code(replay[:1000])}"
