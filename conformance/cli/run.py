"""`conformance run`."""

import argparse
import contextlib
import os

import typer


def run(context: typer.Context) -> None:
    """Run the shipped suites, or the suite files given. Takes all of pytest's flags."""
    from conformance.executors.launching import early_launch
    from conformance.executors.libc import take_long_turns

    if {"-h", "--help"} & set(context.args):
        typer.echo(_help())
        return
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # idle threads are to sleep, and leave their cores to others
    take_long_turns()
    is_distributed = any(word.startswith(("-n", "--numprocesses", "--tx")) for word in context.args)
    with contextlib.nullcontext() if is_distributed else early_launch():
        raise typer.Exit(_run_pytest(context.args))


def _run_pytest(arguments: list[str]) -> int:
    import pytest

    from conformance.plugin.options import own_flags, prefixed

    # No conftest or configuration of the folder that the user stands in may change a verdict.
    own = ["-pconformance.plugin", "--shipped-suites", "--noconftest", f"--config-file={os.devnull}", "--rootdir=."]
    own += ["--confcutdir=.", "-opython_files=", "--no-header"]
    own += ["--assert=plain", "-pno:anyio", "-pno:hypothesispytest"]  # these serve test functions, and are slow to load
    return int(pytest.main(prefixed([*own, *arguments], own_flags())))


def _help() -> str:
    from conformance.plugin.options import add_options

    parser = argparse.ArgumentParser(
        "conformance run",
        usage="%(prog)s [SUITE...] [options]",
        description="Run the shipped suites, or the suite files and folders given.",
        epilog="pytest's own flags work too, such as -k WORDS, -n PROCESSES, -x, -v, --lf, --collect-only, --forked "
        "and --junitxml FILE. `pytest --help` lists them.",
    )
    add_options(parser.add_argument)
    return parser.format_help()
