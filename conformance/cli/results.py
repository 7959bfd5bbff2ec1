"""The commands on results files: `diff`, `merge` and `known-failures`."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.inputs import intact_bundle, is_bundle, refuse_overwrite
from conformance.errors import InputError
from conformance.reports.markup import counted, one_line


def diff(
    old: Annotated[Path, typer.Argument(help="The earlier results or bundle.")],
    new: Annotated[Path, typer.Argument(help="The later results or bundle.")],
    out: Annotated[Path | None, typer.Option(help="Also write the Markdown to this file.")] = None,
    allow_dropped: Annotated[
        bool, typer.Option("--allow-dropped", help="Do not fail on cases that are no longer claimed or run.")
    ] = False,
) -> None:
    """Show regressions, fixes, dropped claims and creeping errors as Markdown. Exits 1 on a regression."""
    from conformance.files.results import write_atomically
    from conformance.files.results.slim import read_slim
    from conformance.reports.changes import compare, to_markdown

    if out:
        refuse_overwrite(out, [old, new])
    gc.disable()  # nothing that is read forms a cycle, and walking it takes as long as reading it
    try:
        changes = compare(*(intact_bundle(path)[1] if is_bundle(path) else [read_slim(path)] for path in (old, new)))
    finally:
        gc.enable()
    text = to_markdown(changes)
    typer.echo(text, nl=False)
    if out:
        write_atomically(out, text.encode())
    raise typer.Exit(int(changes.regressed(allow_dropped=allow_dropped)))


def merge(
    shards: Annotated[list[Path], typer.Argument(help="The results files of the shards.")],
    out: Annotated[Path, typer.Option(help="The results file to write.")],
) -> None:
    """Join the results of shards, and judge the whole run. Exits 1 if it fails, or if shards are missing or clash."""
    from conformance.files.results import FAILING, is_required_skip, objections, read_results, write_results
    from conformance.reports.coverage import Coverage
    from conformance.reports.merging import merge_results
    from conformance.reports.terminal import summary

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
    typer.echo(summary(cases, merged.results.backends, Coverage(cases)), nl=False)
    typer.echo(f"wrote {out}: {counted(len(cases), 'case')} from {counted(len(set(shards)), 'file')}")
    for reason in reasons:
        typer.secho(f"FAILED: {one_line(reason)}", fg="red", bold=True)
    raise typer.Exit(int(bool(reasons)))


def known_failures(
    results: Annotated[Path, typer.Argument(help="A file that --results wrote.")],
    out: Annotated[Path | None, typer.Option(help="The file to write; standard output if left out.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace that file if it exists.")] = False,
) -> None:
    """Write a known-failures file that lists each failure of a run."""
    from conformance.files.known_failures.draft import draft_entries, dump_entries
    from conformance.files.results import read_results, write_atomically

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
