"""The `conformance` command. Each module here that has `register(app)` adds its commands."""

import importlib
import io
import pkgutil
import sys
from typing import Annotated

import typer

from conformance import __version__
from conformance.errors import InputError

USAGE_ERROR = 2


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"quant-conformance {__version__}")
        raise typer.Exit


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def root(
        version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
    ) -> None:
        """Tell whether a backend computes quantized operations correctly and, if not, what is wrong."""

    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if hasattr(module, "register"):
            module.register(app)
    return app


def main() -> None:
    if sys.platform == "win32":
        typer.echo("error: conformance needs Linux, as it runs kernels in forked processes. Use WSL 2.", err=True)
        sys.exit(USAGE_ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character must not end the command
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_app()(prog_name="conformance")
    except InputError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(USAGE_ERROR)
