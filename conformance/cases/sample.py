"""A large problem as shuffled copies of a small one, which the float64 judge can afford.

The entries of a signature's independent axes do not affect each other, so a problem that repeats them has results
that repeat too. The kernel runs at full size, and reduced axes such as K are never shortened.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from conformance.formats import FLOAT_DTYPES, numpy_dtype
from conformance.op import Copies, Op, Problem, Repetition, Rng
from conformance.op.signature import Signature, Tensor

_LONGEST = 512


def _is_separable(op: Op, p: Signature) -> bool:
    floats = all(tensor.dtype in FLOAT_DTYPES for tensor in p.output_tensors.values())
    return floats and op.has_fixed_limits


def _length(op: Op, p: Signature, pattern: str, axis: str, enough: int) -> int | None:
    """The least length of whole units that is enough and valid. None unless the axis holds it twice."""
    full, extents = p.size_of(axis) or 0, p.extents_of(axis)
    unit = math.lcm(*(extent.per for extent in extents))
    shared = any(extent.per > 1 for t in p.output_tensors.values() for _, extent in t.extents if extent.axis == axis)
    if (full % unit and shared) or any(extent.plus or extent.padded_to for extent in extents):
        return None
    least = max(-(-min(enough, _LONGEST) // unit), 2) * unit
    lengths = range(least, min(full // 2, least + _LONGEST * unit) + 1, unit)
    return next((length for length in lengths if not any(op.objections(p.changed(**{axis: length}), pattern))), None)


def shortened(op: Op, p: Signature, pattern: str) -> Signature:
    """The parameters of what is judged: `p` itself unless it is `sampled`."""
    return p.changed(**_lengths(op, pattern, *vars(p).items())) if p.sampled else p


@lru_cache(maxsize=1024)
def _lengths(op: Op, pattern: str, *values: tuple[str, Any]) -> dict[str, int]:
    p = op.signature(**dict(values))
    lengths = [(axis, n) for axis, enough in p.independent().items() if (n := _length(op, p, pattern, axis, enough))]
    return dict(lengths if _is_separable(op, p) else lengths[:1])


def copies_of(sample: Problem, full: Signature, rng: Rng) -> Copies:
    """How a sample is repeated to the size of `full`."""

    def places(tensors: Mapping[str, Tensor], axis: str) -> dict[str, tuple[int, int]]:
        found = ((name, tensor, tensor.place_of(axis)) for name, tensor in tensors.items())
        return {name: (place, tensor.shape(full.size_of)[place]) for name, tensor, place in found if place is not None}

    repetitions = []
    for axis in full.independent():
        short, long, unit = getattr(sample.params, axis), getattr(full, axis), full.unit_of(axis)
        if short != long:
            ids = tuple(name for name, tensor in full.input_tensors.items() if tensor.indexes == axis)
            sources = rng.permutation(-(-long // unit)) % (short // unit)
            arguments, outputs = places(full.input_tensors, axis), places(full.output_tensors, axis)
            repetitions.append(Repetition(short // unit, sources, arguments, outputs, ids))
    return Copies(tuple(repetitions), sample.op.outputs(sample), _is_separable(sample.op, full), stored_bytes(full))


def stored_bytes(p: Signature) -> int:
    """Of all of a call's tensors."""
    return sum(math.prod(tensor.shape(p.size_of)) * numpy_dtype(tensor.dtype).itemsize for tensor in p.tensors)
