"""`conformance run`."""

import argparse
import os

import typer


def run(context: typer.Context) -> None:
    """Run the shipped suites, or the suite files given. Takes all of pytest's flags."""
    import pytest

    from conformance.plugin.options import own_flags, prefixed

    if {"-h", "--help"} & set(context.args):
        typer.echo(_help())
        return
    # No conftest or configuration of the folder that the user stands in may change a verdict.
    own = ["-pconformance.plugin", "--shipped-suites", "--noconftest", f"--config-file={os.devnull}", "--rootdir=."]
    own += ["--confcutdir=.", "-opython_files=", "--no-header"]
    own += ["--assert=plain", "-pno:anyio", "-pno:hypothesispytest"]  # these serve test functions, and are slow to load
    raise typer.Exit(int(pytest.main(prefixed([*own, *context.args], own_flags()))))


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
