"""The files that the report commands read."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from conformance.errors import InputError
from conformance.reports.markup import printable

if TYPE_CHECKING:
    from collections.abc import Iterable

    from conformance.certify.bundle import Bundle
    from conformance.files.results import Results


def is_bundle(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def intact_bundle(path: Path) -> tuple[Bundle, list[Results]]:
    """A bundle and its runs. It may hold failures, but its files must match its manifest."""
    from conformance.certify.bundle import Refused, read_bundle

    try:
        bundle = read_bundle(path)
        return bundle, bundle.runs()
    except Refused as refused:
        raise InputError(printable(f"{path}: {refused}")) from None


def read_runs(path: Path) -> list[Results]:
    """The run in a results file, or those in a bundle."""
    from conformance.files.results import read_results

    return intact_bundle(path)[1] if is_bundle(path) else [read_results(path)]


def refuse_overwrite(out: Path, inputs: Iterable[Path]) -> None:
    if any(out.resolve() == path.resolve() for path in inputs):
        raise InputError(f"--out {out} is one of the inputs, which would be lost")
