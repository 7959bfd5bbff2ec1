"""The matrix as one offline HTML file. The table is written here; the script adds the filters and the details."""

import base64
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

import jinja2

from conformance import __version__
from conformance.files.results import BACKEND_FAULTS, CaseResult
from conformance.reports.markup import percent, printable
from conformance.reports.matrix.cells import LABELS, Cell
from conformance.reports.matrix.model import Column, Matrix
from conformance.reports.matrix.speeds import typical_speedup
from conformance.reports.records import pairs, table


def to_html(matrix: Matrix) -> str:
    files = resources.files(__package__)
    template, style, *scripts = (
        (files / name).read_text(encoding="utf-8") for name in ("page.html", "page.css", "details.js", "table.js")
    )
    script = "".join(scripts)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"percent": percent, "speedup": typical_speedup, "commas": "{:,}".format}
    counts, rows = matrix.counts, [row for op in matrix.ops for row in op.formats]
    page = environment.from_string(template).render(
        matrix=matrix,
        labels=LABELS,
        states=Counter(cell.state for row in rows for cell in row.cells),
        column_states=[Counter(row.cells[index].state for row in rows) for index in range(len(matrix.columns))],
        tested=[column.tested for column in matrix.columns],
        row_count=len(rows),
        counts=counts,
        failed=sum(counts[status] for status in BACKEND_FAULTS),
        dates=sorted({date for column in matrix.columns for date in column.facts.get("date", ())}),
        version=__version__,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(_data(matrix), separators=(",", ":")).replace("<", "\\u003c"),
    )
    return page.encode(errors="replace").decode()


def _data(matrix: Matrix) -> dict[str, Any]:
    """Cases are rows of numbers that point into one list of strings, which keeps 100,000 of them to a few MB."""
    strings: dict[str, int] = {"": 0}

    def string(text: object) -> int:
        return strings.setdefault(str(text), len(strings))

    def case(result: CaseResult) -> list[Any]:
        share = result.share if result.share is not None and math.isfinite(result.share) else None
        texts = (result.id, result.method, result.status, result.check, result.message, result.behaviour)
        more = (result.replay, result.known_reason, ", ".join(result.not_observed))
        return [share, result.seed, *map(string, (*texts, *more, _error_map(result)))]

    def cell(own: Cell, *, with_cases: bool) -> dict[str, Any]:
        return {
            "state": own.state,
            "note": own.note,
            "speeds": [speed.model_dump() for speed in own.speeds],
            "cases": [case(result) for result in own.cases] if with_cases else None,
        }

    ops = [
        {
            "op": op.op,
            "cells": [cell(own, with_cases=False) for own in op.cells],
            "formats": [
                {"format": row.format, "cells": [cell(own, with_cases=True) for own in row.cells]} for row in op.formats
            ],
        }
        for op in matrix.ops
    ]
    columns = [_column(column) for column in matrix.columns]
    return {"labels": LABELS, "columns": columns, "ops": ops, "strings": [printable(text) for text in strings]}


def _error_map(result: CaseResult) -> str:
    return json.dumps(result.error_map, separators=(",", ":")) if result.error_map else ""


def _column(column: Column) -> dict[str, Any]:
    methods = [
        {"op": str(method.get("op")), "name": str(method.get("name")), "claims": "; ".join(_claims(method))}
        for method in column.methods
    ]
    facts = {**column.facts, **({} if column.tiers is None else {"certified tiers": list(column.tiers) or ["none"]})}
    return {"backend": column.backend, "hardware": column.hardware, "facts": facts, "methods": methods}


def _claims(method: Mapping[str, Any]) -> Iterator[str]:
    limits = {**table(method.get("claims")), **{key: method.get(key) for key in ("layouts", "where", "requires")}}
    for name, value in limits.items():
        if value:
            yield f"{name} {', '.join(map(str, value)) if isinstance(value, list) else value}"
    yield pairs(method.get("numerics"), "=") or "float32 arithmetic"
