"""Tiny checkpoints, made on the spot and cached. A case names one as `tiny:NAME`."""

from pathlib import Path

from conformance.errors import InputError, suggest
from conformance.models import side_worker
from conformance.models.cache import cached_folder, source_digest, versions
from conformance.models.tiny.exported import EXPORTS, export_all
from conformance.models.tiny.written import WRITERS

PREFIX = "tiny:"


def checkpoint(name: str) -> Path:
    """Its folder. All of amd-quark's exports are made together, since importing it is what takes the time."""
    ours = source_digest("models/tiny/*.py", "references/numpy/*.py", "formats/*.py")
    if name in WRITERS:
        return cached_folder("checkpoints", (name, ours), WRITERS[name])
    if name not in EXPORTS:
        raise InputError(f"there is no tiny checkpoint {name!r}; {suggest(name, [*WRITERS, *EXPORTS])}")
    side_worker.require("quark", "transformers")
    key = (ours, versions(["amd-quark", "transformers", "torch"]))
    return cached_folder("checkpoints", key, lambda folder: side_worker.ask(export_all, folder, once=True)) / name
