"""`conformance selfcheck`."""

import os
import re
from typing import Annotated

import typer

from conformance.errors import InputError, suggest


def selfcheck(
    op: Annotated[list[str] | None, typer.Option(help="Only this op's kernels. Repeatable.")] = None,
    names: Annotated[str, typer.Option("--kernel", "-k", help="Only kernels whose names match this regex.")] = "",
    only: Annotated[str | None, typer.Option(help="Only the `faulty` or the `legal` kernels.")] = None,
    profile: Annotated[str, typer.Option(help="The cases to run: quick, standard or full.")] = "quick",
    seed: Annotated[int, typer.Option(min=0, help="The first seed.")] = 0,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds.")] = 1,
    jobs: Annotated[int | None, typer.Option("--jobs", "-j", "-n", min=1, help="Processes; one a core.")] = None,
    verbose: Annotated[
        int, typer.Option("--verbose", "-v", count=True, help="Also list poor diagnoses; twice, every kernel.")
    ] = 0,
) -> None:
    """Test the harness itself, on kernels that are known to be faulty or legal."""
    from rich.console import Console

    from conformance.cases import PROFILES
    from conformance.ops import get_op
    from conformance.selfcheck import report
    from conformance.selfcheck.jobs import run_trials
    from conformance.selfcheck.score import Outcome, Selection

    for option, value, valid in (("--profile", profile, PROFILES), ("--only", only, ("faulty", "legal"))):
        if value is not None and value not in valid:
            raise InputError(f"{option} cannot be {value!r}; {suggest(value, valid)}")
    try:
        re.compile(names)
    except re.error as error:
        raise InputError(f"--kernel {names!r} is no regular expression: {error}") from None
    selection = Selection(tuple(get_op(name).name for name in op or ()), names, only, profile)
    all_seeds, outcomes = range(seed, seed + seeds), list[Outcome]()
    for finished in run_trials(selection, all_seeds, jobs or os.cpu_count() or 1):
        seconds = sum(outcome.seconds for outcome in finished)
        typer.echo(f"{finished[0].op}, seed {finished[0].seed}: {len(finished)} kernels in {seconds:.0f} s", err=True)
        for outcome in finished:
            for line in report.remarks(outcome, verbose):
                typer.echo(line)
        outcomes += finished
    recorded = [outcome for outcome in outcomes if outcome.held_to_record(profile)]
    worse = [outcome for outcome in recorded if outcome.against_record < 0]
    for outcome in worse:
        typer.echo("\n".join(report.regression(outcome)))
    if verbose and (better := [outcome.name for outcome in recorded if outcome.against_record > 0]):
        typer.echo(f"better than recorded: {', '.join(better)}")
    Console(width=100).print(report.table(outcomes))
    typer.echo(report.summary(outcomes, all_seeds))
    raise typer.Exit(0 if all(outcome.right for outcome in outcomes) and not worse else 1)
