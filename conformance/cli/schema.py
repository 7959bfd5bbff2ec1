"""`conformance schema`."""

import json
from typing import Annotated

import typer

from conformance.cli.options import Extend
from conformance.errors import InputError, suggest


def register(app: typer.Typer) -> None:
    app.command()(schema)


def schema(
    kind: Annotated[str, typer.Argument(help="suite, known-failures or results.")], extend: Extend = None
) -> None:
    """Print the JSON Schema of a kind of file, for editors and for programs that read results."""
    from conformance.schemas import SCHEMAS

    if kind not in SCHEMAS:
        raise InputError(f"there is no schema {kind!r}; {suggest(kind, SCHEMAS)}")
    typer.echo(json.dumps(SCHEMAS[kind](), indent=1, ensure_ascii=False))
