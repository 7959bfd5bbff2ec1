"""A benchmark's results as text."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from conformance.bench.rows import BenchResults, Row, Untimed
from conformance.files.results import FAILING


def _duration(seconds: float) -> str:
    unit, name = (1e-6, "µs") if seconds < 2e-3 else (1e-3, "ms") if seconds < 2 else (1, "s")
    return f"{seconds / unit:.1f} {name}"


def _share(row: Row) -> str:
    """Of the ceiling that it is nearer to."""
    share, ceiling = max((row.bandwidth_share, "copy"), (row.flop_share or 0, "matmul"))
    return f"{share:4.0%} of {ceiling:6}"


def _rows(rows: Sequence[Row]) -> Iterator[str]:
    width = max((len(f"{row.backend} {row.method}") for row in rows), default=0)
    for case, of_case in itertools.groupby(rows, lambda row: row.id):
        yield case
        for row in of_case:
            name, ratio = f"{row.backend} {row.method}", f"{row.speedup:6.2f}× {row.peer}" if row.peer else ""
            clock = " (wall clock)" if row.clock == "wall" and row.threads is None else ""
            time = f"{_duration(row.median_seconds):>10} ±{row.spread / 2:4.0%}"
            yield f"  {name:{width}} {time}  {_share(row)} {ratio}{clock}".rstrip()


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    """Each backend's speedups on each op that has several cases. Its fastest method stands for it."""
    speedups = defaultdict[tuple[str, str], dict[str, float]](dict)
    for row in rows:
        if row.speedup:
            of_op = speedups[row.op, row.backend]
            of_op[row.id] = max(row.speedup, of_op.get(row.id, 0))
    width = max((len(" ".join(key)) for key in speedups), default=0)
    for key, of_op in speedups.items():
        if len(of_op) > 1:
            worst, mean = min(of_op.values()), statistics.geometric_mean(of_op.values())
            yield f"{' '.join(key):{width}}  worst {worst:5.2f}×, geometric mean {mean:5.2f}×, of {len(of_op)} cases"


def _ceilings(results: BenchResults) -> Iterator[str]:
    names = {
        "copy": "copy {:.4g} GB/s",
        "matmul": "matmul {:,.0f} GFLOP/s",
        "matmul_8_bits": "in 8 bits {:,.0f} GFLOP/s",
    }
    for device, rates in results.ceilings.items():
        yield f"{device}: " + ", ".join(text.format(rates[kind] / 1e9) for kind, text in names.items() if kind in rates)


def _untimed(entries: Sequence[Untimed]) -> Iterator[str]:
    skipped = Counter((entry.backend, entry.status, entry.message) for entry in entries if entry.status not in FAILING)
    for (backend, status, message), count in skipped.items():
        yield f"{backend}: {count} {status}: {message}"
    for entry in entries:
        if entry.status in FAILING:
            yield f"NOT TIMED {entry.id} on {entry.backend} {entry.method}, {entry.status}:"
            yield from (f"  {line}" for line in entry.message.splitlines())


def report(results: BenchResults) -> str:
    """For each case and method the median, half the interquartile range, the share of a ceiling and the speedup."""
    sections = (_rows(results.rows), _summary(results.rows), _ceilings(results), _untimed(results.untimed))
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in sections)))
