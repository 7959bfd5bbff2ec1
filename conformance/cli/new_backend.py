"""`conformance new-backend`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer


def new_backend(
    name: Annotated[str, typer.Argument(help="What --backend will call it, such as acme-npu.")],
    out: Annotated[Path | None, typer.Option(help="The folder to write it in; NAME if left out.")] = None,
) -> None:
    """Write an installable backend package with one working op, a known-failures file and a CI workflow."""
    from conformance.scaffold import write_backend_package

    folder = out or Path(name)
    for path in write_backend_package(name, folder):
        typer.echo(f"wrote {path}")
    typer.echo(f"\nNext:\n  cd {shlex.quote(str(folder))}\n  pip install -e .\n  conformance run --backend {name}")
