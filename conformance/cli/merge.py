"""`conformance merge`."""

from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.inputs import refuse_overwrite
from conformance.reports.markup import counted, one_line


def register(app: typer.Typer) -> None:
    app.command()(merge)


def merge(
    shards: Annotated[list[Path], typer.Argument(help="The results files of the shards.")],
    out: Annotated[Path, typer.Option(help="The results file to write.")],
) -> None:
    """Join the results of shards, and judge the whole run. Exits 1 if it fails, or if shards are missing or clash."""
    from conformance.files.results.files import read_results, write_results
    from conformance.files.results.model import FAILING
    from conformance.files.results.outcome import is_required_skip, objections
    from conformance.reports.merging import merge_results
    from conformance.reports.terminal import render, summary_table

    refuse_overwrite(out, shards)
    merged = merge_results({str(path): read_results(path) for path in shards})
    write_results(out, merged.results)
    cases, environment = merged.results.cases, merged.results.environment
    reasons = [*merged.problems, *objections(cases, environment["asked_backends"], environment["require"])]
    if failing := [case for case in cases if case.status in FAILING]:
        first = failing[0]
        reasons.append(
            f"{counted(len(failing), 'failing case')}, such as {first.id} on {first.backend}: {first.status}"
        )
    if skipped := [case for case in cases if is_required_skip(case, environment["require"])]:
        reasons.append(f"--require asks for {counted(len(skipped), 'skipped case')}, such as {skipped[0].id}")
    typer.echo(render(summary_table(cases)), nl=False)
    typer.echo(f"wrote {out}: {counted(len(cases), 'case')} from {counted(len(set(shards)), 'file')}")
    for reason in reasons:
        typer.secho(f"FAILED: {one_line(reason)}", fg="red", bold=True)
    raise typer.Exit(int(bool(reasons)))
