"""Join the results of shards, and say what is missing or does not fit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from conformance.files.results import FAILING, CaseResult, Results
from conformance.reports.markup import counted
from conformance.reports.records import items, table

# What all shards of one run agree on.
_SHARED = ("profile", "seed", "edition", "selection", "filters")
# The releases that a verdict hangs on.
_DECIDING = ("quant-conformance", "torch", "numpy", "gguf")
_MOST_NAMED = 10


@dataclass(frozen=True)
class Merged:
    """With any of `problems`, the results are marked as incomplete."""

    results: Results
    problems: list[str]


def merge_results(files: Mapping[str, Results]) -> Merged:
    """`files` are by name. Results that were not sharded can be joined too, as long as they do not clash."""
    runs = list(files.values())
    problems = [f"{name} is incomplete: its run was cut short" for name, run in files.items() if not run.complete]
    sharded = any(_shard(run) for run in runs)
    if sharded:
        problems += [*_shard_problems(files), *_differences(files)]
    cases, clashes = _joined_cases(files)
    backends, unlike = _joined_backends(files)
    problems += clashes + unlike
    environment = {key: value for key, value in runs[0].environment.items() if key != "shard"}
    for key in ("asked_backends", "require"):
        environment[key] = list(dict.fromkeys(str(item) for run in runs for item in items(run.environment.get(key))))
    for key in _SHARED:
        if any(run.environment.get(key) != environment.get(key) for run in runs):
            environment.pop(key, None)
    selection = environment.get("selection")
    total = selection.get("total") if sharded and isinstance(selection, dict) else None
    held = sum(not case.explored for case in cases)
    if total is not None and total != held:
        problems.append(f"the run has {counted(total, 'case')}, and the shards hold {held:,}")
    if machines := {key: value for run in runs for key, value in table(run.environment.get("machines")).items()}:
        environment["machines"] = machines
    return Merged(Results(complete=not problems, environment=environment, backends=backends, cases=cases), problems)


def _shard(run: Results) -> tuple[int, int] | None:
    match run.environment.get("shard"):
        case {"index": int(index), "count": int(count)}:
            return index, count
    return None


def _shard_problems(files: Mapping[str, Results]) -> Iterator[str]:
    holders: dict[tuple[int, int], list[str]] = defaultdict(list)
    for name, run in files.items():
        if shard := _shard(run):
            holders[shard].append(name)
        else:
            yield f"{name} is no shard, and the others are"
    for (index, count), names in sorted(holders.items()):
        if len(names) > 1:
            yield f"shard {index}/{count} is given more than once: {', '.join(names)}"
    counts = sorted({count for _, count in holders})
    if len(counts) > 1:
        yield f"the shards clash: they split the run into {' and into '.join(map(str, counts))}"
    elif lacking := counts[0] - len(holders):
        first = range(1, min(counts[0], len(holders) + _MOST_NAMED) + 1)
        missing = [f"{index}/{counts[0]}" for index in first if (index, counts[0]) not in holders]
        more = f" and {lacking - len(missing)} more" if lacking > len(missing) else ""
        yield f"missing {'shard' if lacking == 1 else 'shards'}: {', '.join(missing)}{more}"


def _differences(files: Mapping[str, Results]) -> Iterator[str]:
    (first_name, first), *others = files.items()
    for name, run in others:
        for key in _SHARED:
            ours, theirs = first.environment.get(key), run.environment.get(key)
            if ours != theirs:
                what = "they select different cases" if key == "selection" else f"{key} is {ours} and {theirs}"
                yield f"{first_name} and {name} clash: {what}"
                break
        ours, theirs = (table(each.environment.get("versions")) for each in (first, run))
        for package in _DECIDING:
            if ours.get(package) != theirs.get(package):
                yield f"{first_name} and {name} clash: {package} is {ours.get(package)} and {theirs.get(package)}"


def _joined_cases(files: Mapping[str, Results]) -> tuple[list[CaseResult], list[str]]:
    """Where two files hold one case, a failure stands."""
    cases: dict[tuple[str, str, str], tuple[str, CaseResult]] = {}
    clashes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, run in files.items():
        for case in run.cases:
            holder, earlier = cases.setdefault(case.key, (name, case))
            if earlier.status != case.status:
                clashes[holder, name].append(f"{case.id} on {case.backend}: {earlier.status} and {case.status}")
                if case.status in FAILING:
                    cases[case.key] = name, case
    problems = [
        f"{one} and {other} clash in {counted(len(found), 'case')}, such as {found[0]}"
        for (one, other), found in clashes.items()
    ]
    return [case for _, (_, case) in sorted(cases.items())], problems


def _joined_backends(files: Mapping[str, Results]) -> tuple[dict[str, dict[str, Any]], list[str]]:
    backends: dict[str, dict[str, Any]] = {}
    problems = []
    for file, run in files.items():
        for name, described in run.backends.items():
            joined = backends.setdefault(name, {})
            for key, what in (("methods", "claims"), ("description", "description")):
                if key in joined and key in described and joined[key] != described[key]:
                    problems.append(f"{file} clashes with an earlier file: backend {name} differs in its {what}")
            # Hosted CI hands out several kinds of machine, so that is no clash; but the results name them all.
            kinds = [kind for found in (joined, described) for kind in str(found.get("hardware", "")).split(" + ")]
            joined |= described | ({"hardware": " + ".join(sorted(set(kinds) - {""}))} if any(kinds) else {})
    return backends, problems
