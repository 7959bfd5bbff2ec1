"""The score, as text."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table

from conformance.selfcheck.score import Outcome, Tally, tally

_COLUMNS = ("faulty", "caught", "missed", "upstream caught", "diagnosed", "wrong cause", "legal", "falsely refused")


def _cells(counts: Tally) -> list[str]:
    upstream = f"{counts.upstream_caught} of {counts.upstream_tried}" if counts.upstream_tried else "-"
    cells = (counts.faulty, counts.caught, counts.faulty - counts.caught, upstream, counts.named, counts.misnamed)
    return [str(cell) for cell in (*cells, counts.legal, counts.refused)]


def table(outcomes: Sequence[Outcome]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    result.add_column("op", no_wrap=True)
    for column in _COLUMNS:
        result.add_column(column.replace(" ", "\n"), justify="right", no_wrap=True)
    for op in sorted({outcome.op for outcome in outcomes}):
        result.add_row(op, *_cells(tally(outcome for outcome in outcomes if outcome.op == op)))
    result.add_row("all", *_cells(tally(outcomes)), style="bold")
    return result


def remarks(outcome: Outcome, verbosity: int) -> Iterator[str]:
    """Wrong verdicts and new wrong causes; then also every diagnosis that falls short; then every kernel."""
    who = f"{outcome.name} (seed {outcome.seed})"
    evidence = [f"    {case}: {said}" for case, said in outcome.failures]
    if not outcome.cases:
        yield f"NOT TRIED {who}: {outcome.declined or 'it claims no case'}"
    elif not outcome.right and outcome.kind:
        yield f"MISSED {who}: passed all {outcome.cases} cases that it claims"
    elif not outcome.right:
        yield from (f"FALSELY REFUSED {who}", *evidence)
    elif outcome.misnamed and (verbosity or outcome.against_record < 0):
        yield f"wrong cause for {who}: {outcome.misnamed[0]}"
        yield from evidence if verbosity else ()
    elif outcome.kind and verbosity > outcome.named:
        yield from (f"{'diagnosed' if outcome.named else 'not diagnosed'}: {who}", *evidence)
    elif not outcome.kind and verbosity > 1:
        yield f"passed: {who}, {outcome.cases} cases, at most {outcome.share:.0%} of a limit"


def regression(outcome: Outcome) -> Iterator[str]:
    """A diagnosis that is worse than recorded, with all that was said."""
    now = ("diagnosed" if outcome.named else "not diagnosed") + " and given a wrong cause" * bool(outcome.misnamed)
    yield f"WORSE THAN RECORDED {outcome.name}: {now}. Mend the diagnosis, or enter it in its shelf's `record`."
    yield from (f"    {case}: {said}" for case, said in outcome.failures)


def summary(outcomes: Sequence[Outcome], seeds: Sequence[int]) -> str:
    counts = tally(outcomes)
    diagnosed = f", {counts.named / counts.faulty:.0%} with the right cause or place" if counts.faulty else ""
    misnamed = f" and {counts.misnamed} with a wrong cause" if counts.misnamed else ""
    return (
        f"Caught {counts.caught} of {counts.faulty} faulty kernels{diagnosed}{misnamed}; "
        f"refused {counts.refused} of {counts.legal} legal ones; "
        + (f"seed {seeds[0]}." if len(seeds) == 1 else f"seeds {seeds[0]} to {seeds[-1]}.")
    )
