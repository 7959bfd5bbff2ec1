"""`conformance diff`."""

from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.inputs import read_runs, refuse_overwrite


def register(app: typer.Typer) -> None:
    app.command()(diff)


def diff(
    old: Annotated[Path, typer.Argument(help="The earlier results or bundle.")],
    new: Annotated[Path, typer.Argument(help="The later results or bundle.")],
    out: Annotated[Path | None, typer.Option(help="Also write the Markdown to this file.")] = None,
    allow_dropped: Annotated[
        bool, typer.Option("--allow-dropped", help="Do not fail on cases that are no longer claimed or run.")
    ] = False,
) -> None:
    """Show regressions, fixes, dropped claims and creeping errors as Markdown. Exits 1 on a regression."""
    from conformance.files.results.files import write_atomically
    from conformance.reports.changes import compare, to_markdown

    if out:
        refuse_overwrite(out, [old, new])
    changes = compare(read_runs(old), read_runs(new))
    text = to_markdown(changes)
    typer.echo(text, nl=False)
    if out:
        write_atomically(out, text.encode())
    raise typer.Exit(int(changes.regressed(allow_dropped=allow_dropped)))
