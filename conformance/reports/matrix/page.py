"""The matrix as one offline HTML file. The table is written here; the script adds the filters and the details."""

import base64
import gzip
import hashlib
import json
import math
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from conformance import __version__
from conformance.files.results import BACKEND_FAULTS, CaseResult
from conformance.reports.markup import printable
from conformance.reports.matrix.arithmetic import class_titles
from conformance.reports.matrix.cells import LABELS, Cell, worst_share
from conformance.reports.matrix.declarations import declared_for
from conformance.reports.matrix.errors import OUTPUT_TYPES
from conformance.reports.matrix.model import Column, Matrix, Row, format_label
from conformance.reports.matrix.refusals import reason
from conformance.reports.matrix.served import Kernel, ModelRow
from conformance.reports.matrix.speeds import typical_speedup

_SCRIPTS = (
    "elements.js", "charts.js", "cases.js", "details.js", "served.js", "table.js", "filters.js", "address.js",
    "theme.js",
)  # fmt: skip


def to_html(matrix: Matrix, models: Sequence[ModelRow] = (), *, by_model: bool = False, base_url: str = "") -> str:
    """`by_model` starts it on `models`. A Markdown file that a message cites is looked for under `base_url`."""
    files = resources.files(__package__)
    template, style, *scripts = (
        (files / name).read_text(encoding="utf-8") for name in ("page.html", "page.css", *_SCRIPTS)
    )
    script = "\n".join(scripts)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"speedup": typical_speedup, "commas": "{:,}".format}
    counts, rows = matrix.counts, [row for op in matrix.ops for row in op.formats]
    every_row: list[Row | ModelRow] = [*rows, *models]
    data = json.dumps(_data(matrix, models), separators=(",", ":")).encode()
    page = environment.from_string(template).render(
        matrix=matrix,
        models=models,
        view="model" if by_model else "op",
        base_url=base_url,
        labels=LABELS,
        states=Counter(cell.state for row in every_row for cell in row.cells),
        column_states=[{row.cells[index].state for row in every_row} for index in range(len(matrix.columns))],
        tested=[column.tested for column in matrix.columns],
        classes=class_titles(),
        classes_used={name for row in rows for cell in row.cells for name in cell.classes},
        counts=counts,
        failed=sum(counts[status] for status in BACKEND_FAULTS),
        dates=sorted({date for column in matrix.columns for date in column.facts.get("date", ())}),
        version=__version__,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=base64.b64encode(gzip.compress(data, 6, mtime=0)).decode(),
    )
    return page.encode(errors="replace").decode()


def _data(matrix: Matrix, models: Sequence[ModelRow]) -> dict[str, Any]:
    """Cases are rows of numbers that point into one list of strings, which a browser parses quickly."""
    strings: dict[str, int] = {"": 0}

    def string(text: object) -> int:
        return strings.setdefault(str(text), len(strings))

    def case(result: CaseResult, column: Column) -> list[Any]:
        message = reason(result, declared_for(result, column.declared))
        texts = (result.id, result.method, result.status, result.check, message, result.behaviour)
        more = (result.replay, result.known_reason, ", ".join(result.not_observed))
        figures = (_finite(result.share), _finite(result.relative_error), result.seed)
        return [*figures, *map(string, (*texts, *more, _error_map(result)))]

    def cell(own: Cell, column: Column, *, with_cases: bool) -> dict[str, Any]:
        return {
            "state": own.state,
            "note": own.note,
            "errors": own.errors,
            "speeds": [speed.model_dump() for speed in own.speeds],
            "arithmetic": [
                [string(method), each.precision, string(each.words), len(cases), _finite(worst_share(cases))]
                for (each, method), cases in own.arithmetic.items()
            ],
            "cases": [case(result, column) for result in own.cases] if with_cases else None,
        }

    def cells(row: Row) -> list[dict[str, Any]]:
        pairs = zip(row.cells, matrix.columns, strict=True)
        return [cell(own, column, with_cases=not row.formats) for own, column in pairs]

    def kernel(own: Kernel) -> list[Any]:
        evidence, instead = own.evidence, " and ".join(own.replaces)
        methods = ", ".join(dict.fromkeys(case.method for case in evidence.cases))
        counts = " · ".join(f"{count:,} {status.replace('_', ' ')}" for status, count in evidence.counts.items())
        texts = (own.op, own.format, evidence.state, evidence.note, "; ".join(own.uses), instead, methods, counts)
        example = next((case.id for case in evidence.cases if case.status in (*BACKEND_FAULTS, "known_failure")), "")
        return [int(own.counts), *map(string, (*texts, example, format_label(own.op, own.variant)))]

    served = [
        {
            "title": row.model.title,
            "notes": row.model.notes,
            "uncovered": row.model.uncovered,
            "cells": [
                {"state": own.state, "note": own.note, "kernels": [kernel(each) for each in own.kernels]}
                for own in row.cells
            ],
        }
        for row in models
    ]
    ops = [
        {
            "op": op.op,
            "cells": cells(op),
            "formats": [{"format": row.format, "cells": cells(row)} for row in op.formats],
        }
        for op in matrix.ops
    ]
    columns = [_column(column) for column in matrix.columns]
    texts = [printable(text) for text in strings]
    named = {"labels": LABELS, "classes": class_titles(), "outputs": OUTPUT_TYPES}
    return {**named, "columns": columns, "ops": ops, "models": served, "strings": texts}


def _finite(share: float | None) -> float | None:
    return share if share is not None and math.isfinite(share) else None


def _error_map(result: CaseResult) -> str:
    return json.dumps(result.error_map, separators=(",", ":")) if result.error_map else ""


def _column(column: Column) -> dict[str, Any]:
    methods = [{"op": each.op, "name": each.method, "claims": str(each)} for each in column.methods]
    facts = {**column.facts, **({} if column.tiers is None else {"certified tiers": list(column.tiers) or ["none"]})}
    name = f"{column.backend} ({column.short_hardware})"
    return {"backend": column.backend, "hardware": column.hardware, "name": name, "facts": facts, "methods": methods}
