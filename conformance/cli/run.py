"""`conformance run`."""

import os
from pathlib import Path

import typer


def register(app: typer.Typer) -> None:
    settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=settings, add_help_option=False)(run)


def run(context: typer.Context) -> None:
    """Run the shipped suites, or the suite files given. Takes all of pytest's flags."""
    import pytest

    from conformance.suite.shipped import data_root

    class DefaultSuites:
        @pytest.hookimpl(tryfirst=True)
        def pytest_configure(self, config: pytest.Config) -> None:
            if not config.getoption("file_or_dir"):
                config.args[:] = [str(data_root() / "suites")]

    # No conftest or configuration of the folder that the user stands in may change a verdict.
    own = ["-p", "conformance.plugin", "--noconftest", "-c", os.devnull, "--rootdir", str(data_root())]
    own += ["-o", f"cache_dir={Path.cwd() / '.pytest_cache'}"]
    raise typer.Exit(int(pytest.main([*own, *context.args], plugins=[DefaultSuites()])))
