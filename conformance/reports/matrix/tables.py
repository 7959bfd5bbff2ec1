"""The matrix as Markdown, CSV and JSON."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from conformance.files.results import STATUSES
from conformance.reports.markup import markdown, markdown_table, spreadsheet
from conformance.reports.matrix.arithmetic import class_titles
from conformance.reports.matrix.cells import LABELS, Cell, State
from conformance.reports.matrix.errors import OUTPUT_TYPES
from conformance.reports.matrix.model import Column, Matrix
from conformance.reports.matrix.served import GAPS, ModelCell, ModelRow
from conformance.reports.matrix.speeds import typical_speedup

FORMAT = 1
_SIGNS: dict[State, str] = {
    "passed": "✓", "partial": "◐", "failed": "✗", "known_failure": "⚠", "gated": "⊘", "not_run": "○",
    "unsupported": "·",
}  # fmt: skip


def to_markdown(matrix: Matrix) -> str:
    """With a row for each format a cell also says which part is missing; with one for each op it is only a sign."""
    first = ["op"] if matrix.by_op else ["op", "format"]
    rows = [
        [markdown(text) for text in (row.op, row.format)[: len(first)]]
        + [_markdown_cell(cell, brief=matrix.by_op) for cell in row.cells]
        for row in matrix.rows
    ]
    grid = markdown_table(first + [_heading(column) for column in matrix.columns], rows)
    legend = _legend([cell for row in matrix.rows for cell in row.cells], matrix.columns)
    return "\n\n".join([grid, *legend, *_classes_by_op(matrix), *_errors(matrix)]) + "\n"


def models_to_markdown(matrix: Matrix, rows: Sequence[ModelRow]) -> str:
    """A grid of signs, and then the note of each cell whose backend claims some of the model."""
    headings, signs, notes = [_heading(column) for column in matrix.columns], [], []
    for row in rows:
        names = [markdown(row.name), markdown(row.form)]
        signs.append(names + [_SIGNS[cell.state] + _class_of(cell) for cell in row.cells])
        notes += [
            [*names, heading, markdown(cell.note)]
            for heading, cell in zip(headings, row.cells, strict=True)
            if cell.note and cell.state != "unsupported"
        ]
    parts = [markdown_table(["model", "served as", *headings], signs)]
    parts += _legend([cell for row in rows for cell in row.cells], matrix.columns)
    parts += [markdown_table(["model", "served as", "backend", "note"], notes)] * bool(notes)
    return "\n\n".join(parts) + "\n"


def _classes_by_op(matrix: Matrix) -> Iterator[str]:
    rows = [[markdown(row.op), *("/".join(cell.classes) for cell in row.cells)] for row in matrix.rows]
    if matrix.by_op and (classed := [row for row in rows if any(row[1:])]):
        yield markdown_table(["precision class", *map(_heading, matrix.columns)], classed)


def _errors(matrix: Matrix) -> Iterator[str]:
    rows = []
    for row in matrix.rows:
        name, errors = markdown(f"{row.op} {row.format}"), [cell.errors for cell in row.cells]
        for output in (output for output in OUTPUT_TYPES if any(output in each for each in errors)):
            own = (each.get(output) for each in errors)
            rows.append([name, output, *(f"{each.median:.1e} ({each.worst:.1e})" if each else "" for each in own)])
    if rows:
        yield "Relative error, ‖output − exact‖ / ‖exact‖, of the passed cases on normal data: the median (the worst)."
        yield markdown_table(["relative error", "output", *map(_heading, matrix.columns)], rows)


def _legend(cells: Sequence[Cell | ModelCell], columns: Sequence[Column]) -> Iterator[str]:
    present = {cell.state for cell in cells}
    yield ", ".join(f"{sign} {LABELS[state]}" for state, sign in _SIGNS.items() if state in present)
    if classes := {name for cell in cells for name in cell.classes}:
        titles = "; ".join(f"{name}, {title}" for name, title in class_titles().items() if name in classes)
        yield f"Precision classes, which set the limits: {titles}."
    for column in columns:
        if column.filters:
            runs = "only filtered runs" if column.filtered else "a filtered run among others"
            yield f"{_heading(column)} has {runs}: {markdown(column.filters)}."


def _heading(column: Column) -> str:
    place = markdown(column.short_hardware) if column.tested else "untested"
    limits = ["filtered"] * column.filtered + ["incomplete"] * (column.tested and not column.complete)
    return f"{markdown(column.backend)} ({', '.join([place, *limits])})"


def _class_of(cell: Cell | ModelCell) -> str:
    return f" (class {'/'.join(cell.classes)})" * bool(cell.classes)


def _markdown_cell(cell: Cell, *, brief: bool) -> str:
    sign, speedup, precision = _SIGNS[cell.state], typical_speedup(cell.speeds), "" if brief else _class_of(cell)
    if cell.state in ("failed", "known_failure"):
        return f"{sign} {cell.text}{precision}"
    if brief or cell.state == "unsupported":
        return sign + precision
    words = markdown(cell.note) if cell.state == "partial" else cell.text
    return f"{sign} {words}{precision}" + (f", {speedup:.2f}× its peer's speed" if speedup else "")


def _records(matrix: Matrix) -> Iterator[dict[str, Any]]:
    for row in matrix.rows:
        for column, cell in zip(matrix.columns, row.cells, strict=True):
            speedup, errors = typical_speedup(cell.speeds), cell.errors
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
                **{
                    f"{which}_error_{output}": getattr(errors.get(output), which, None)
                    for output in OUTPUT_TYPES
                    for which in ("median", "worst")
                },
            }


def _model_records(matrix: Matrix, rows: Sequence[ModelRow]) -> Iterator[dict[str, Any]]:
    for row in rows:
        for column, cell in zip(matrix.columns, row.cells, strict=True):
            yield {
                "model": row.name,
                "served_as": row.form,
                "backend": column.backend,
                "hardware": column.hardware,
                "state": cell.state,
                "note": cell.note,
                **{gap.field: "; ".join(cell.gaps.get(name, ())) for name, gap in GAPS.items()},
                "precision_class": "/".join(cell.classes),
                "filters": column.filters,
            }


def to_csv(matrix: Matrix) -> str:
    return _csv(_records(matrix))


def models_to_csv(matrix: Matrix, rows: Sequence[ModelRow]) -> str:
    return _csv(_model_records(matrix, rows))


def to_json(matrix: Matrix) -> str:
    return _json(matrix, _records(matrix))


def models_to_json(matrix: Matrix, rows: Sequence[ModelRow]) -> str:
    return _json(matrix, _model_records(matrix, rows))


def _csv(records: Iterable[dict[str, Any]]) -> str:
    """A line for each cell."""
    text, cells = io.StringIO(), list(records)
    writer = csv.writer(text)
    writer.writerows(cell.keys() for cell in cells[:1])
    writer.writerows([spreadsheet(each) if isinstance(each, str) else each for each in cell.values()] for cell in cells)
    return text.getvalue()


def _json(matrix: Matrix, records: Iterable[dict[str, Any]]) -> str:
    columns = [
        {"backend": c.backend, "hardware": c.hardware, "tested": c.tested, "complete": c.complete, "tiers": c.tiers}
        for c in matrix.columns
    ]
    document = {"format": FORMAT, "title": matrix.title, "columns": columns, "cells": list(records)}
    return json.dumps(document, indent=1) + "\n"


# The writers, by a file's ending.
BY_OP = {".md": to_markdown, ".csv": to_csv, ".json": to_json}
BY_MODEL = {".md": models_to_markdown, ".csv": models_to_csv, ".json": models_to_json}
