"""`conformance bench`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conformance.cli.options import Extend
from conformance.errors import InputError

if TYPE_CHECKING:
    from conformance.cases import Case


def bench(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Shapes, in the format of a suite. The shipped ones for the backends' device if left out."),
    ] = None,
    backend: Annotated[list[str] | None, typer.Option(help="A backend to time; repeatable.")] = None,
    op: Annotated[list[str] | None, typer.Option(help="Only this op; repeatable.")] = None,
    keyword: Annotated[
        list[str] | None, typer.Option("-k", help="Only cases whose id contains this; repeatable.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads; torch's choice if left out.")] = None,
    seed: Annotated[int, typer.Option(help="The seed of the inputs.")] = 0,
    results: Annotated[Path | None, typer.Option(help="Write the rows to this JSON file.")] = None,
    extend: Extend = None,
) -> None:
    """Time backends against each other and the machine's ceilings, on the shapes that they pass."""
    from conformance.bench.report import report
    from conformance.bench.session import Session
    from conformance.cases import data_root, load_cases
    from conformance.executors.discovery import default_backends
    from conformance.executors.pool import TimedPool
    from conformance.files.results import FAILING
    from conformance.files.results.files import check_writable, encoded, write_atomically
    from conformance.ops import get_op

    ops, defaults = {get_op(name).name for name in op or ()}, default_backends()
    specs = backend or [name for name in defaults if name.endswith("-cuda")] or defaults
    if results is not None:
        check_writable(results)
    cases = _chosen(load_cases(files), ops, keyword) if files else None
    with TimedPool(threads, max_alive=len(specs)) as pool:
        backends = pool.inspect(specs)
        shipped = "cpu.yaml" if any(info.device == "cpu" for info in backends) else "gpu.yaml"
        cases = cases or _chosen(load_cases([data_root() / "benchmarks" / shipped]), ops, keyword)
        session = Session(pool, backends, seed, lambda step: typer.echo(step, err=True))
        found = session.results
        try:
            session.run(cases)
        finally:
            typer.echo(f"\n{report(found)}")
            if results is not None:
                write_atomically(results, encoded(results, found.model_dump_json(indent=1).encode() + b"\n"))
    idle = [info.name for info in backends if all(row.backend != info.name for row in found.rows)]
    if idle:
        typer.echo(f"nothing was timed on {', '.join(idle)}")
    raise typer.Exit(int(bool(idle) or any(entry.status in FAILING for entry in found.untimed)))


def _chosen(cases: list[Case], ops: set[str], keywords: list[str] | None) -> list[Case]:
    chosen = [
        case for case in cases if (not ops or case.op_name in ops) and any(word in case.id for word in keywords or [""])
    ]
    if not chosen:
        known = ", ".join(dict.fromkeys(case.op_name for case in cases))
        raise InputError(f"no shape matches --op and -k; there are shapes for {known}")
    return chosen
