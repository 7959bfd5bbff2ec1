"""Options that several commands take."""

from typing import Annotated

import typer


def _load(places: list[str] | None) -> list[str]:
    if places:
        from conformance.ops import registry

        registry.load(*places)
    return places or []


Extend = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE_OR_MODULE", callback=_load, help="Add the ops and formats that it lists. Repeatable."),
]
