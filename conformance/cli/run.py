"""`conformance run`."""

import os

import typer


def register(app: typer.Typer) -> None:
    settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=settings, add_help_option=False)(run)


def run(context: typer.Context) -> None:
    """Run the shipped suites, or the suite files given. Takes all of pytest's flags."""
    import pytest

    # No conftest or configuration of the folder that the user stands in may change a verdict.
    own = ["-pconformance.plugin", "--shipped-suites", "--noconftest", f"--config-file={os.devnull}", "--rootdir=."]
    own += ["--confcutdir=.", "-opython_files="]
    own += ["--assert=plain", "-pno:anyio", "-pno:hypothesispytest"]  # these serve test functions, and are slow to load
    raise typer.Exit(int(pytest.main([*own, *context.args])))
