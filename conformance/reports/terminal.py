"""The closing table of a run."""

import io
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from conformance.files.results import FAILING, SKIPPED, STATUSES, Brief, CaseResult
from conformance.reports.coverage import Coverage, Row, declared_methods
from conformance.reports.markup import counted, one_line, percent
from conformance.reports.records import items, recorded_class

_MOST_REASONS = 8


def render(renderable: RenderableType, *, colour: bool = False) -> str:
    text = io.StringIO()
    width = max(shutil.get_terminal_size().columns, 120)
    Console(file=text, force_jupyter=False, force_terminal=colour, no_color=not colour, width=width).print(renderable)
    return "".join(line.rstrip() + "\n" for line in text.getvalue().splitlines())


def plain_table(*headers: str) -> Table:
    return Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def summary(
    results: Sequence[CaseResult | Brief],
    backends: Mapping[str, Mapping[str, Any]],
    coverage: Coverage,
    *,
    colour: bool = False,
) -> str:
    """The table, and then a line for each thing that it does not show."""
    lines = [*_conventions(backends), *skip_reasons(results), *_left_out(results, backends)]
    if explored := sum(result.explored for result in results):
        lines.append(f"--explore drew {counted(explored, 'case')} of these")
    watched = Counter(tool for result in results for tool in result.sanitized)
    lines += [f"{tool} watched {counted(count, 'case')} of these" for tool, count in watched.items()]
    table = summary_table(results, backends, coverage)
    return (render(table, colour=colour) if table.rows else "") + "".join(f"{one_line(line)}\n" for line in lines)


def summary_table(
    results: Sequence[CaseResult | Brief],
    backends: Mapping[str, Mapping[str, Any]] = {},
    coverage: Coverage | None = None,
) -> Table:
    """A row for each method, with a column for each status that occurs and the worst error as a share of its limit."""
    cells: dict[Row, list[CaseResult | Brief]] = defaultdict(list)
    for result in results:
        if result.method:
            cells[result.backend, result.op, result.method].append(result)
    present = {"passed", "failed", *(result.status for cell in cells.values() for result in cell)}
    statuses = [status for status in STATUSES if status in present]
    coverage, declared = coverage or Coverage(), declared_methods(backends)
    further = {
        "class": {row: _classes(row, declared.get(row, [])) for row in cells},
        "kernels": {row: str(coverage.kernels(row) or "") for row in cells},
        "claimed, but in no case": {row: coverage.unmet(row, declared.get(row, [])) for row in cells},
    }
    further = {header: column for header, column in further.items() if any(column.values())}
    table = plain_table()
    for header in ("backend", "op", "method"):
        table.add_column(header, overflow="fold")
    for header in (*statuses, "worst error / limit"):
        table.add_column(header, justify="right", min_width=max(map(len, header.split())))
    for header in further:
        table.add_column(header, overflow="fold")
    for row, cell in sorted(cells.items()):
        counts = Counter(result.status for result in cell)
        numbers = [
            Text(str(counts[status]), "red" if status in FAILING else "") if counts[status] else Text("·")
            for status in statuses
        ]
        table.add_row(*map(Text, row), *numbers, _worst_share(cell), *(Text(each[row]) for each in further.values()))
    return table


def _classes(row: Row, declarations: Sequence[Mapping[str, Any]]) -> str:
    return ", ".join(sorted({recorded_class(each.get("numerics"), row[1]) or "none" for each in declarations}))


def _conventions(backends: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for (backend, op, method), declarations in declared_methods(backends).items():
        if stated := dict.fromkeys(str(each) for one in declarations for each in items(one.get("conventions"))):
            yield f"{backend}.{method} declares that it departs from {op}: it {', and '.join(stated)}"


def _left_out(results: Sequence[CaseResult | Brief], backends: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    unclaimed = Counter(result.backend for result in results if not result.method)
    if unclaimed:
        each = ", ".join(f"{count:,} by {backend}" for backend, count in unclaimed.items())
        yield f"cases that are not claimed (unsupported): {each}; `conformance list --backend B` says why"
    ran = {(result.backend, result.op, result.method) for result in results}
    idle = [f"{row[0]}.{row[2]}" for row in declared_methods(backends) if row not in ran]
    if idle := list(dict.fromkeys(idle)):
        more = f" and {len(idle) - _MOST_REASONS} more" if len(idle) > _MOST_REASONS else ""
        yield f"these suites and filters give no case to {', '.join(idle[:_MOST_REASONS])}{more}"


def _worst_share(results: Sequence[CaseResult | Brief]) -> str:
    shares = [result.share for result in results if result.status in ("passed", "failed")]
    if not shares:
        return "·"
    if None in shares:
        return "∞"
    return percent(max(share or 0.0 for share in shares))


def skip_reasons(results: Sequence[CaseResult | Brief]) -> Iterator[str]:
    """Why claimed cases came to no verdict, most frequent first."""
    idle = (result for result in results if result.method and result.status in (*SKIPPED, "not_run"))
    reasons = Counter((result.backend, result.status, result.message) for result in idle)
    for (backend, status, message), count in reasons.most_common(_MOST_REASONS):
        yield f"{backend}: {count} {status}: {message}"
    if len(reasons) > _MOST_REASONS:
        yield f"and {len(reasons) - _MOST_REASONS} more reasons (-rs shows each)"
