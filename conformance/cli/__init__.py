"""The `conformance` command. Its modules import what a command needs only when it runs, so that it starts quickly."""

import io
import sys
from typing import Annotated

import typer

from conformance import __version__
from conformance.cli import bench, certify, check_model, inspect, new_backend, replay, results, run, selfcheck
from conformance.cli.matrix import matrix
from conformance.cli.measure import measure
from conformance.errors import InputError

USAGE_ERROR = 2

_COMMANDS = (
    *(measure, replay.replay, check_model.check_model, bench.bench, new_backend.new_backend),
    *(results.diff, results.merge, results.known_failures, matrix),
    *(certify.certify, certify.verify, certify.seal),
    *(inspect.env, inspect.schema, selfcheck.selfcheck),
)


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

    passing_on = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=passing_on, add_help_option=False)(run.run)
    app.command("list")(inspect.list_cases)
    for command in _COMMANDS:
        app.command()(command)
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
