"""`conformance matrix`."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conformance.cli.inputs import intact_bundle, is_bundle, read_runs, refuse_overwrite
from conformance.cli.options import Extend
from conformance.errors import InputError, suggest
from conformance.reports.markup import counted, one_line

if TYPE_CHECKING:
    from conformance.models.serving.steps import Model
    from conformance.reports.matrix.model import Source
    from conformance.reports.matrix.speeds import Speed

_MOST_BENCH_BYTES = 16 << 20
_PAGES, _VIEWS = (".html", ".htm"), ("format", "op", "model")


def matrix(
    files: Annotated[list[Path], typer.Argument(help="Results, bundles and bench results.")],
    out: Annotated[Path, typer.Option(help="The file to write: .html, .md, .csv or .json.")],
    by: Annotated[str, typer.Option(help="A row for each `format`, `op` or `model`.")] = "format",
    title: Annotated[str, typer.Option(help="The page's heading.")] = "Capability matrix",
    untested: Annotated[
        list[str] | None, typer.Option(help="Give this backend a column even if it has no results.")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help="In the view by model, show this config.json, folder, Hub repo or GGUF file, and not ours."),
    ] = None,
    base_url: Annotated[
        str, typer.Option(help="The web address of the folder under which the page's links find cited documents.")
    ] = "",
    extend: Extend = None,
) -> None:
    """Draw what each backend was measured to support, as op × format, or models, against backend × hardware."""
    from conformance.files.results import write_atomically
    from conformance.reports.matrix.model import Source, build_matrix
    from conformance.reports.matrix.page import to_html
    from conformance.reports.matrix.served import model_rows
    from conformance.reports.matrix.tables import BY_MODEL, BY_OP

    ending, endings = out.suffix.lower(), [*_PAGES, *BY_OP]
    if ending not in endings:
        raise InputError(f"--out {out}: the ending chooses the format; {suggest(out.suffix, endings)}")
    if by not in _VIEWS:
        raise InputError(f"--by cannot be {by!r}; {suggest(by, _VIEWS)}")
    if model and by != "model" and ending not in _PAGES:
        raise InputError("--model goes with --by model, or with a page")
    if base_url and not re.fullmatch(r"https?://[^\s?#]+", base_url):
        raise InputError(f"--base-url must be a folder's address, such as https://example.org/repo, not {base_url!r}")
    refuse_overwrite(out, files)
    models = _models(model or ()) if by == "model" or ending in _PAGES else {}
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
    served = model_rows(models, built.columns)
    if ending in _PAGES:
        text = to_html(built, served, by_model=by == "model", base_url=base_url and base_url.rstrip("/") + "/")
    else:
        text = BY_MODEL[ending](built, served) if by == "model" else BY_OP[ending](built)
    write_atomically(out, text.encode())
    placed = [speed for column in built.columns for speed in column.speeds]
    shown = {(name, speed.hardware) for speed in placed for name in (speed.backend, speed.peer)}
    if unplaced := sum((speed.backend, speed.hardware) not in shown for speed in speeds):
        typer.echo(f"warning: {counted(unplaced, 'bench row')} match no column's backend and hardware", err=True)
    count = len(served if by == "model" else built.rows)
    typer.echo(f"wrote {out}: {counted(count, 'row')}, {counted(len(built.columns), 'column')}")


def _models(paths: Sequence[str]) -> Mapping[tuple[str, str], Model]:
    from conformance.models.serving import Options, read_model
    from conformance.models.serving.published import published_models

    own = {path: read_model(path, Options()) for path in paths}
    return {(path, each.title.removeprefix(f"{path}: ")): each for path, each in own.items()} or published_models()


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
