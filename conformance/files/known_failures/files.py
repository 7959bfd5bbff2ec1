"""The known-failures file: its shape, and reading it."""

import fnmatch
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from conformance.errors import InputError, suggest
from conformance.files.document import Document, Strict, Text, Texts, listed
from conformance.files.results import BACKEND_FAULTS
from conformance.gating import requires


class EntryModel(Strict):
    """Cases that fail for one reason."""

    cases: Texts = Field(min_length=1, description="Ids, or patterns over the whole id with * and ?.")
    reason: Text = Field(min_length=1, description="Why they fail.")
    backend: Texts | None = Field(None, min_length=1, description="Names or patterns; the file's if left out.")
    method: Texts = Field(["*"], min_length=1, description="Names or patterns.")
    versions: Texts | None = Field(None, description="Conditions such as `torchao<=0.18`; all must hold.")
    hardware: Texts | None = Field(None, description="Conditions such as `sm90` or `not gpu`; one must hold.")
    status: Texts = Field(list(BACKEND_FAULTS), min_length=1, description="How they fail: failed, crashed or timeout.")
    cause: Text = Field(
        "*", description="The failure's symptom, or a pattern over its cause. Another still fails the run."
    )
    may_pass: bool = Field(False, description="The fault comes and goes, so a pass is not unexpected.")
    link: Text | None = Field(None, description="Where the fault is tracked.")


class FileModel(Strict):
    """Known failures for quant-conformance."""

    format: int = Field(1, ge=1, le=1)
    backend: Texts | None = Field(None, min_length=1, description="Names or patterns; every backend if left out.")
    description: Text | None = None
    define: Any = Field(None, description="A place for YAML anchors.")
    known_failures: Annotated[list[Any], BeforeValidator(lambda value: [] if value is None else listed(value))]


class Entry(BaseModel):
    """An entry as it was read.

    Attributes:
        cases: Each pattern, with its file and line.
        conditions: Its versions and its hardware, as `requires` expressions.
    """

    place: str
    cases: dict[str, str]
    reason: str
    backends: list[str]
    methods: list[str]
    conditions: list[str]
    statuses: list[str]
    cause: str
    may_pass: bool
    built_in: bool = False


def read_known_failures(path: Path, default_backend: str = "*") -> list[Entry]:
    """Raises `InputError` with all the file's mistakes."""
    document = Document.read(path)
    head = document.validate(FileModel, document.data)
    entries = []
    for location, model in document.entries("known_failures", EntryModel):
        conditions = {
            "versions": requires.joined("and", model.versions),
            "hardware": requires.joined("or", model.hardware),
        }
        for key, text in conditions.items():
            try:
                if text is not None:
                    requires.parse(text)
            except InputError as error:
                document.complain((*location, key), key + str(error).removeprefix("requires"))
        for status in model.status:
            if status.lower() not in BACKEND_FAULTS:
                message = f"status cannot be {status!r}; {suggest(status, BACKEND_FAULTS)}"
                document.complain((*location, "status"), message)
        lines = {pattern: document.line((*location, "cases", index)) for index, pattern in enumerate(model.cases)}
        entry = Entry(
            place=f"{path}:{document.line(location)}",
            cases={pattern: f"{path}:{line}" for pattern, line in lines.items()},
            reason=" ".join(model.reason.split()) + (f" ({model.link})" if model.link else ""),
            backends=model.backend or (head.backend if head else None) or [default_backend],
            methods=model.method,
            conditions=[text for text in conditions.values() if text],
            statuses=[status.lower() for status in model.status],
            cause=model.cause,
            may_pass=model.may_pass,
        )
        entries.append(entry)
    document.finish()
    return entries


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
