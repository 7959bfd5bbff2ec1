"""`conformance measure`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.options import Extend
from conformance.errors import InputError
from conformance.reports.markup import printable


def measure(
    backend: Annotated[list[str] | None, typer.Option(help="As for `run`. Repeatable.")] = None,
    op: Annotated[list[str] | None, typer.Option(help="Only this op. Repeatable.")] = None,
    results: Annotated[Path | None, typer.Option(help="Also write what was found to this JSON file.")] = None,
    seed: Annotated[int, typer.Option(help="The seed of the inputs.")] = 0,
    known_failures: Annotated[list[Path] | None, typer.Option(help="Leave out the cases that it lists.")] = None,
    extend: Extend = None,
) -> None:
    """Find the tightest Numerics that explains each method. Exits 1 if no legal arithmetic explains one."""
    from conformance.cases import Case, Task
    from conformance.cases.shipped import SUFFIXES, built_in_entries
    from conformance.engine import Runner
    from conformance.engine.measurement import measurement
    from conformance.executors.discovery import default_backends
    from conformance.executors.libc import keep_freed_memory
    from conformance.executors.pool import Pool
    from conformance.files.known_failures.files import read_known_failures
    from conformance.files.known_failures.matching import KnownFailures
    from conformance.files.results.files import check_writable, write_atomically
    from conformance.ops import all_ops, get_op
    from conformance.ops.models import ModelOp

    ops = {get_op(name.lower()).name for name in op or all_ops()}
    ops = {name for name in ops if not isinstance(get_op(name), ModelOp)}
    listed = [entry for path in known_failures or () for entry in read_known_failures(path)]
    if results:
        if results.suffix.lower() in (*SUFFIXES, ".py"):
            raise InputError(f"--results writes JSON, and would replace {results}; name a .json file")
        check_writable(results)
    keep_freed_memory()
    found = []
    with Pool() as pool:
        backends = pool.inspect(backend or default_backends())
        runner, known = Runner(pool, seed, keep=1), KnownFailures([*listed, *built_in_entries(backends)])
        runner.advises = False
        chosen = [(info, method) for info in backends for method in info.methods if method.op in ops]
        for info, method in chosen:
            like = Case(method.op, dict.fromkeys(get_op(method.op).parameters), next(iter(get_op(method.op).patterns)))
            found.append(measurement(runner, Task(like, info, method), known))
            typer.echo(printable(str(found[-1])))
    if not (measured := [each for each in found if not each.is_skipped]):
        raise InputError(
            "no method was measured" + ("" if found else f": none implements {', '.join(op or ['a kernel'])}")
        )
    if results:
        write_atomically(results, json.dumps({"methods": [each.to_json() for each in measured]}, indent=1).encode())
    raise typer.Exit(int(any(each.numerics is None for each in measured)))
