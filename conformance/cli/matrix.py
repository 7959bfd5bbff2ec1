"""`conformance matrix`."""

from __future__ import annotations

import gzip
import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conformance.cli.inputs import intact_bundle, is_bundle, read_runs, refuse_overwrite
from conformance.cli.options import Extend
from conformance.errors import InputError, suggest
from conformance.reports.markup import counted, one_line

if TYPE_CHECKING:
    from conformance.reports.matrix.model import Source
    from conformance.reports.matrix.speeds import Speed

_MOST_BENCH_BYTES = 16 << 20


def matrix(
    files: Annotated[list[Path], typer.Argument(help="Results, bundles and bench results.")],
    out: Annotated[Path, typer.Option(help="The file to write: .html, .md, .csv or .json.")],
    by: Annotated[str, typer.Option(help="A row for each `format`, or for each `op`.")] = "format",
    title: Annotated[str, typer.Option(help="The page's heading.")] = "Capability matrix",
    untested: Annotated[
        list[str] | None, typer.Option(help="Give this backend a column even if it has no results.")
    ] = None,
    extend: Extend = None,
) -> None:
    """Draw what each backend was measured to support, as op × format against backend × hardware."""
    from conformance.files.results import write_atomically
    from conformance.reports.matrix.model import Source, build_matrix
    from conformance.reports.matrix.page import to_html
    from conformance.reports.matrix.tables import to_csv, to_json, to_markdown

    writers = {".html": to_html, ".htm": to_html, ".md": to_markdown, ".csv": to_csv, ".json": to_json}
    if out.suffix.lower() not in writers:
        raise InputError(f"--out {out}: the ending chooses the format; {suggest(out.suffix, writers)}")
    if by not in ("format", "op"):
        raise InputError(f"--by cannot be {by!r}; {suggest(by, ['format', 'op'])}")
    refuse_overwrite(out, files)
    sources, speeds = [], []
    for path in files:
        if is_bundle(path):
            sources.append(_bundle(path))
        elif (rows := _bench_rows(path)) is not None:
            speeds += rows
        else:
            sources.append(Source(read_runs(path)))
    built = build_matrix(sources, speeds, untested or (), title, by_op=by == "op")
    if not built.ops:
        raise InputError("these files hold no cases; a matrix needs results or a bundle")
    write_atomically(out, writers[out.suffix.lower()](built).encode())
    if unplaced := len(speeds) - sum(len(column.speeds) for column in built.columns):
        typer.echo(f"warning: {counted(unplaced, 'bench row')} match no column's backend and hardware", err=True)
    typer.echo(f"wrote {out}: {counted(len(built.rows), 'row')}, {counted(len(built.columns), 'column')}")


def _bundle(path: Path) -> Source:
    """One that does not verify is shown as plain results that may lack cases."""
    from conformance.certify.bundle import Refused
    from conformance.certify.edition import index_file
    from conformance.certify.verifying import verify_bundle
    from conformance.reports.matrix.model import Source

    bundle, runs = intact_bundle(path)
    try:
        awards = verify_bundle(bundle, index_file()).awards
    except Refused as refused:
        typer.echo(one_line(f"warning: {path} certifies nothing: {str(refused).splitlines()[0]}"), err=True)
        return Source([run.model_copy(update={"complete": run.complete and refused.whole}) for run in runs])
    return Source(runs, [f"{award.title}, class {award.precision}" for award in awards if not award.lacking])


def _bench_rows(path: Path) -> list[Speed] | None:
    """None unless it is a file of `conformance bench`. What is wrong with other files is for their reader to say."""
    from pydantic import ValidationError

    from conformance.reports.matrix.speeds import Bench

    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read(_MOST_BENCH_BYTES)
        data = json.loads(content) if b'"rows"' in content else None
    except (OSError, EOFError, ValueError, RecursionError, zlib.error):
        return None
    if not isinstance(data, dict) or "rows" not in data or "cases" in data:
        return None
    try:
        return Bench.model_validate(data).rows
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: not a bench file: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
