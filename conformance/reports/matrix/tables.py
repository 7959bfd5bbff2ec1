"""The matrix as Markdown, CSV and JSON."""

import csv
import io
import json
from collections.abc import Iterator
from typing import Any

from conformance.files.results import STATUSES
from conformance.reports.markup import markdown, markdown_table, spreadsheet
from conformance.reports.matrix.arithmetic import class_titles
from conformance.reports.matrix.cells import LABELS, Cell, State
from conformance.reports.matrix.model import Column, Matrix
from conformance.reports.matrix.speeds import typical_speedup

FORMAT = 1
_SIGNS: dict[State, str] = {
    "passed": "✓", "partial": "◐", "failed": "✗", "known_failure": "⚠", "gated": "⊘", "not_run": "○",
    "unsupported": "·",
}  # fmt: skip
_COLUMNS = (
    "op", "format", "backend", "hardware", "state", "note", "worst_share", "speedup", *STATUSES,
    "precision_class", "arithmetic", "filters",
)  # fmt: skip


def to_markdown(matrix: Matrix) -> str:
    """With a row for each format a cell also says which part is missing; with one for each op it is only a sign."""
    first = ["op"] if matrix.by_op else ["op", "format"]
    rows = [
        [markdown(text) for text in (row.op, row.format)[: len(first)]]
        + [_markdown_cell(cell, brief=matrix.by_op) for cell in row.cells]
        for row in matrix.rows
    ]
    grid = markdown_table(first + [_heading(column) for column in matrix.columns], rows)
    return "\n\n".join([grid, *_legend(matrix), *_classes_by_op(matrix)]) + "\n"


def _classes_by_op(matrix: Matrix) -> Iterator[str]:
    rows = [[markdown(row.op), *("/".join(cell.classes) for cell in row.cells)] for row in matrix.rows]
    if matrix.by_op and (classed := [row for row in rows if any(row[1:])]):
        yield markdown_table(["precision class", *map(_heading, matrix.columns)], classed)


def _legend(matrix: Matrix) -> Iterator[str]:
    cells = [cell for row in matrix.rows for cell in row.cells]
    present = {cell.state for cell in cells}
    yield ", ".join(f"{sign} {LABELS[state]}" for state, sign in _SIGNS.items() if state in present)
    if classes := {name for cell in cells for name in cell.classes}:
        titles = "; ".join(f"{name}, {title}" for name, title in class_titles().items() if name in classes)
        yield f"Precision classes, which set the limits: {titles}."
    for column in matrix.columns:
        if column.filters:
            runs = "only filtered runs" if column.filtered else "a filtered run among others"
            yield f"{_heading(column)} has {runs}: {markdown(column.filters)}."


def _heading(column: Column) -> str:
    place = markdown(column.short_hardware) if column.tested else "untested"
    return f"{markdown(column.backend)} ({place}{', filtered' if column.filtered else ''})"


def _markdown_cell(cell: Cell, *, brief: bool) -> str:
    sign, speedup, classes = _SIGNS[cell.state], typical_speedup(cell.speeds), "/".join(cell.classes)
    precision = f" (class {classes})" * bool(classes and not brief)
    if cell.state in ("failed", "known_failure"):
        return f"{sign} {cell.text}{precision}"
    if brief or cell.state == "unsupported":
        return sign + precision
    words = markdown(cell.note) if cell.state == "partial" else cell.text
    return f"{sign} {words}{precision}" + (f", {speedup:.2f}× its peer's speed" if speedup else "")


def _records(matrix: Matrix) -> Iterator[dict[str, Any]]:
    for row in matrix.rows:
        for column, cell in zip(matrix.columns, row.cells, strict=True):
            speedup = typical_speedup(cell.speeds)
            yield {
                "op": row.op,
                "format": row.format,
                "backend": column.backend,
                "hardware": column.hardware,
                "state": cell.state,
                "note": cell.note,
                "worst_share": cell.worst,
                "speedup": round(speedup, 3) if speedup else None,
                **{status: cell.counts[status] for status in STATUSES},
                "precision_class": "/".join(cell.classes),
                "arithmetic": "; ".join(f"{method} {each.words}" for each, method in cell.arithmetic),
                "filters": column.filters,
            }


def to_csv(matrix: Matrix) -> str:
    """A line for each cell."""
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    for record in _records(matrix):
        writer.writerow({key: spreadsheet(value) if isinstance(value, str) else value for key, value in record.items()})
    return text.getvalue()


def to_json(matrix: Matrix) -> str:
    columns = [
        {"backend": c.backend, "hardware": c.hardware, "tested": c.tested, "complete": c.complete, "tiers": c.tiers}
        for c in matrix.columns
    ]
    document = {"format": FORMAT, "title": matrix.title, "columns": columns, "cells": list(_records(matrix))}
    return json.dumps(document, indent=1) + "\n"
