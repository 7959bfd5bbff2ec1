"""The closing table of a run."""

import io
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from conformance.files.results import FAILING, STATUSES, Brief, CaseResult
from conformance.reports.markup import percent

_MOST_REASONS = 8


def render(renderable: RenderableType, *, colour: bool = False) -> str:
    text = io.StringIO()
    width = max(shutil.get_terminal_size().columns, 120)
    Console(file=text, force_terminal=colour, no_color=not colour, width=width).print(renderable)
    return "".join(line.rstrip() + "\n" for line in text.getvalue().splitlines())


def plain_table(*headers: str) -> Table:
    return Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def summary_table(results: Sequence[CaseResult | Brief]) -> Table:
    """Backend × suite, with a column for each status that occurs and the worst error as a share of its limit."""
    cells: dict[tuple[str, str], list[CaseResult | Brief]] = defaultdict(list)
    for result in results:
        cells[result.backend, result.suite].append(result)
    present = {"passed", "failed", *(result.status for result in results)}
    statuses = [status for status in STATUSES if status in present]
    table = plain_table("backend", "suite")
    for header in (*statuses, "worst error / limit"):
        table.add_column(header, justify="right")
    for (backend, suite), cell in sorted(cells.items()):
        counts = Counter(result.status for result in cell)
        numbers = [
            Text(str(counts[status]), "red" if status in FAILING else "") if counts[status] else Text("·")
            for status in statuses
        ]
        table.add_row(Text(backend), Text(suite), *numbers, _worst_share(cell))
    return table


def _worst_share(results: Sequence[CaseResult | Brief]) -> str:
    shares = [result.share for result in results if result.status in ("passed", "failed")]
    if not shares:
        return "·"
    if None in shares:
        return "∞"
    return percent(max(share or 0.0 for share in shares))


def skip_reasons(results: Sequence[CaseResult | Brief]) -> Iterator[str]:
    """Why cases were gated, unavailable or given up on, most frequent first."""
    idle = (result for result in results if result.status in ("gated", "unavailable", "not_run"))
    reasons = Counter((result.backend, result.status, result.message) for result in idle)
    for (backend, status, message), count in reasons.most_common(_MOST_REASONS):
        yield f"{backend}: {count} {status}: {message}"
    if len(reasons) > _MOST_REASONS:
        yield f"and {len(reasons) - _MOST_REASONS} more reasons (-rs shows each)"
