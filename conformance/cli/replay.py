"""`conformance replay`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from conformance.cli.options import Extend


def replay(
    case_id: Annotated[str, typer.Argument(help="The id that a failure printed.")],
    backend: Annotated[list[str] | None, typer.Option(help="As for `run`. Repeatable.")] = None,
    method: Annotated[str | None, typer.Option(help="Only this method of the backend.")] = None,
    seed: Annotated[int, typer.Option(help="The seed of the run.")] = 0,
    suite: Annotated[list[Path] | None, typer.Option(help="Your own suite, if the case is from one.")] = None,
    shrink: Annotated[bool, typer.Option("--shrink", help="Find the smallest shape and data that fail.")] = False,
    shrink_seconds: Annotated[float, typer.Option(min=0.1, help="How long to search.")] = 60.0,
    script: Annotated[Path | None, typer.Option(help="Write a stand-alone FILE.py, with tensors in FILE.npz.")] = None,
    extend: Extend = None,
    sanitize: Annotated[list[str] | None, typer.Option(help="As for `run`: memcheck or racecheck. Repeatable.")] = None,
) -> None:
    """Rerun one case in this process, where a debugger or compute-sanitizer can follow it.

    With --shrink or --sanitize it runs in a worker, so that a crash can be shrunk too.
    Exits with 0 if it passes, 1 if it fails, and 2 if it did not run.
    """
    from conformance.cases.ids import find_case
    from conformance.executors.discovery import default_backends

    case = find_case(case_id, suite or ())

    from conformance.engine.runner import Runner
    from conformance.engine.sanitizing import check_sanitizable, sanitizers
    from conformance.executors.in_process import InProcess
    from conformance.executors.pool import Pool
    from conformance.replay.script import check_destination
    from conformance.replay.session import Replay

    if script is not None:
        check_destination(script)
    with Pool() if shrink or sanitize else InProcess() as executor, contextlib.ExitStack() as held:
        runner = Runner(executor, seed)
        if sanitize and isinstance(executor, Pool):
            check_sanitizable(executor.inspect(backend or default_backends()))
            runner.sanitizers = held.enter_context(sanitizers(sanitize, executor, runner.case_timeout, every_case=True))
        session = Replay(runner, case, method, shrink_seconds if shrink else None, script)
        for spec in backend or default_backends():
            for text in session.run(spec):
                typer.echo(text)
    raise typer.Exit(1 if session.failed else 0 if "passed" in session.statuses else 2)
