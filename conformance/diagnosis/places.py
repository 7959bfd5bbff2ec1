"""Where the wrong elements of an output lie: by index, by the part that they belong to, or by their inputs."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from conformance.formats import Array
from conformance.op import LEAST_EVIDENCE, Finding

# A part is named if it is at most this share of the whole, and a scatter would keep to it at most this often.
_MOST_SHARE, _CHANCE = 0.8, 1e-3
# A place of which less is wrong than this, or a range of values of which less is, only happens to hold the errors.
_LEAST_FILLED, _LEAST_LANES, _LEAST_PRECISION = 0.5, 0.7, 0.6
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)


def _telling(share: float, count: int) -> bool:
    return share <= _MOST_SHARE and share ** (count - 1) < _CHANCE


def by_index(wrong: Array, axes: tuple[str, ...]) -> Iterator[Finding]:
    count = int(np.count_nonzero(wrong))
    for axis, name in enumerate(axes):
        indices = np.flatnonzero(wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis)))
        if found := _residues(name, indices, wrong.shape[axis]) or _span(name, indices, wrong.shape[axis], count):
            yield found


def _span(name: str, indices: Array, length: int, count: int) -> Finding | None:
    first, last = int(indices[0]), int(indices[-1])
    width = last - first + 1
    if not _telling(width / length, count) or (width > 2 and not _telling(width / length, 2 * len(indices))):
        return None
    if width == 1:
        return Finding(f"only one {name}", f"only the last {name}" if last == length - 1 else f"only {name} {first}")
    faint = len(indices) < _LEAST_FILLED * width
    if last == length - 1:
        return Finding(f"only the last {name}s", f"only the last {width} {name}s", faint=faint)
    if first == 0:
        return Finding(f"only the first {name}s", f"only the first {width} {name}s", faint=faint)
    return Finding(f"only some {name}s", f"only {name}s {first} to {last}", faint=faint)


def _residues(name: str, indices: Array, length: int) -> Finding | None:
    """The same lanes of each tile."""
    spans = [
        ((np.ptp(indices % period) + 1) / period, period)
        for period in _PERIODS
        if period < length and indices[0] // period != indices[-1] // period
    ]
    share, period = min(spans, default=(1.0, 1))
    if share > min(0.5, 0.6 * (np.ptp(indices) + 1) / length) or not _telling(share, len(indices)):
        return None
    first, last = (indices % period).min(), (indices % period).max()
    lanes = np.arange(length) % period
    faint = len(indices) < _LEAST_LANES * np.count_nonzero((lanes >= first) & (lanes <= last))
    text = f"only {name}s {first}{f' to {last}' * bool(last > first)} mod {period}"
    return Finding(f"only some {name}s", text, faint=bool(faint))


def by_part(wrong: Array, labels: Mapping[str, Array]) -> Iterator[Finding]:
    """`labels` gives each kind of part, such as "expert", as a boolean `[part, row]` of the rows that each reaches."""
    rows = np.asarray(wrong.reshape(len(wrong), -1).any(axis=1))
    for name, reach in labels.items():
        if len(reach) < 2 or reach.shape[1] != len(rows) or rows.all():
            continue
        hits, misses = reach[:, rows].sum(axis=1), reach[:, ~rows].sum(axis=1)
        alone = np.flatnonzero((hits == rows.sum()) & (misses <= hits))
        if len(alone) == 1:
            yield Finding(f"only one {name}", f"only {name} {alone[0]}")
            continue
        # The first part from which on every one has all its rows wrong.
        start = int(np.flatnonzero(misses).max(initial=-1)) + 1
        if start > 0 and np.count_nonzero(hits[start:]) >= LEAST_EVIDENCE and reach[start:, rows].any(axis=0).all():
            yield Finding(f"only the last {name}s", f"only {name}s from {start} on")


def by_feature(wrong: Array, features: Iterable[tuple[str, Array]]) -> Iterator[Finding]:
    """The narrowest range of one feature, such as each element's code, that holds all the wrong elements."""
    candidates = []
    for name, feature in features:
        if feature.shape == wrong.shape and np.isfinite(seen := feature[wrong]).all():
            inside = (feature >= seen.min()) & (feature <= seen.max())
            precision = len(seen) / np.count_nonzero(inside)
            if precision >= 0.25 and _telling(float(inside.mean()), len(seen)):
                candidates.append((-precision, name, float(seen.min()), float(seen.max())))
    if candidates:
        precision, name, least, most = min(candidates)
        span = f"{least:.8g}" if least == most else f"from {least:.8g} to {most:.8g}"
        yield Finding(
            f"wrong only for some values of {name}",
            f"only where {name} is {span}",
            faint=bool(least < most and -precision < _LEAST_PRECISION),
        )
