"""`conformance known-failures`."""

from pathlib import Path
from typing import Annotated

import typer

from conformance.errors import InputError


def register(app: typer.Typer) -> None:
    app.command("known-failures")(known_failures)


def known_failures(
    results: Annotated[Path, typer.Argument(help="A file that --results wrote.")],
    out: Annotated[Path | None, typer.Option(help="The file to write; standard output if left out.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace that file if it exists.")] = False,
) -> None:
    """Write a known-failures file that lists each failure of a run."""
    from conformance.files.known_failures.draft import draft_entries, dump_entries
    from conformance.files.results.files import read_results, write_atomically

    if out is not None and out.exists() and not force:
        raise InputError(f"{out} exists, and its reasons would be lost; give another name, or --force")
    run = read_results(results)
    entries = draft_entries(run.cases)
    if out is None:
        typer.echo(dump_entries(entries), nl=False)
    else:
        write_atomically(out, dump_entries(entries).encode())
        typer.echo(f"{out}: {sum(len(entry['cases']) for entry in entries)} known failures in {len(entries)} entries")
    if not run.complete:
        typer.echo(f"warning: {results} is an incomplete run, so more cases may fail", err=True)
    if unjudged := sum(case.status in ("error", "not_run") for case in run.cases):
        typer.echo(f"warning: {unjudged} cases are `error` or `not_run`, which no list excuses", err=True)
