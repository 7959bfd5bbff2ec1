"""What the errors themselves say of a field, beyond fitting under its limits."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Expected
from conformance.diagnosis.factors import common_factor, factor_range
from conformance.formats import FLOAT_DTYPES, Array, Groups, float_format, store
from conformance.formats.numbers import E4M3FN, INT8
from conformance.judging.standard import Standard
from conformance.measuring.samples import Bench, Sample, failed_outputs
from conformance.op import LEAST_EVIDENCE, Problem

_BLOCKS, _WHOLE_ROW = (16, 32, 64, 128, 256, 512, 1024), 1 << 20
_SIZES = {"k": 2048, "m": 8, "n": 32, "keys": 64, "experts": 2, "topk": 1}
# How far off 8-bit activations put an ordinary sum, with room to spare.
_INT8_DISTANCES, _CALLS = (0.003, 0.06), 10
# Other roundings come on top of these, and more of them on top of an offset's.
_LIKE_BLOCKS, _LIKE_OFFSETS = 0.4, 0.25


def activation_block(bench: Bench) -> tuple[int, str] | None:
    """The longest block, with its format, whose roundings are the very errors that some variant of the kernel makes."""
    variant = bench.op.parameters.get(bench.op.variant)
    most = 2 if variant and variant.kind == "count" else None  # sizes of groups share their code, and formats may not
    blocks = (_block_of(bench, problem) for problem in itertools.islice(bench.variants("normal", _SIZES), most))
    return max(filter(None, blocks), default=None)


def _block_of(bench: Bench, problem: Problem) -> tuple[int, str] | None:
    name, op, outputs = problem.op.arguments[0], problem.op, bench.call(problem)
    given, (exact, got) = problem.values(name), op.compare(problem, outputs, Numerics())[0]
    if not (exact.wrong(got).any() and _INT8_DISTANCES[0] < exact.distance(got) < _INT8_DISTANCES[1]):
        return None
    fits, x = {}, given.reshape(-1, given.shape[-1])
    lengths = {*_BLOCKS, max(getattr(problem.params, "group_size", None) or 0, _BLOCKS[0])}
    blocks = (*sorted(length for length in lengths if length < x.shape[1]), _WHOLE_ROW)
    for element in (INT8, E4M3FN):
        for block in blocks:
            groups = Groups(x.shape, 1, block)
            step = groups.spread(groups.amax(x)) / element.max
            values = (element.round(x / step, saturate=True) * step).reshape(given.shape)
            rounded = problem.changed(**{name: store(values, "float32")})
            fits[block, element.name] = _likeness(got, exact, op.compare(rounded, outputs, Numerics())[0][0])
        if fits[best := max(fits, key=lambda each: fits[each])] > _LIKE_BLOCKS:
            return best
    return None


def _likeness(got: Array, exact: Expected, rounded: Expected) -> float:
    """The correlation of its errors with those that a rounding would make; 0 unless it makes those in full."""
    errors, predicted = (np.nan_to_num(each - exact.estimate.value) for each in (got, rounded.estimate.value))
    if not 0.6 < np.vdot(errors, predicted) / np.vdot(predicted, predicted) < 1.4:
        return 0.0
    return float(np.vdot(errors, predicted) / np.linalg.norm(errors) / np.linalg.norm(predicted))


def offset_types(samples: Sequence[Sample], types: Sequence[str]) -> list[str]:
    """Those whose roundings of the offsets are among the errors of some call."""

    def likeness(name: str, sample: Sample) -> float:
        (exact, got), (rounded, _) = (sample.judge(Numerics(offsets=each)).comparisons[0] for each in (None, name))
        return _likeness(got, exact, rounded)

    return [name for name in types if any(likeness(name, sample) > _LIKE_OFFSETS for sample in samples)]


def stand_ins(samples: Sequence[Sample], known: Sequence[float]) -> list[float]:
    """The scales that it returns in place of smaller ones; as one of the `known` values, if that is as good.

    An op that returns no scale shows none, so any known one may be at work.
    """
    found: list[float] = []
    for sample in samples:
        if not (scales := [pair for pair in sample.judge(Numerics()).comparisons if "scale" in pair[0].name]):
            return list(known)
        expected, got = scales[0]
        raised = got[(got > np.maximum(1.02 * expected.estimate.value, 0)) & np.isfinite(got) & expected.wrong(got)]
        if raised.size:
            least = float(str(np.float32(raised.min())))
            found += [*(value for value in known if abs(value / least - 1) < 2.0**-7), least]
    return list(dict.fromkeys(found))[:3]


def wrong_constant(samples: Sequence[Sample], tighter: Numerics) -> str | None:
    """The one factor by which most samples miss the limits of a `tighter` arithmetic. No rounding is so steady."""
    failed = list(itertools.islice(failed_outputs(samples, tighter), 12))
    ranges = [each for pair in failed if (each := factor_range(*pair))]
    # A bias, which the factor does not reach, leaves some samples out.
    alike = max(([each for each in ranges if each[0] <= low <= each[1]] for low, _ in ranges), key=len, default=[])
    return common_factor(failed[0][0].name, alike) if len(alike) >= max(3, len(failed) / 2) else None


def flushing(samples: Sequence[Sample], numerics: Numerics) -> Literal["seen", "in part", "unseen"]:
    """Whether a call that needs `flush_subnormals` shows all the subnormals of an input or an output as zero."""
    keeping, keeps_some = replace(numerics, flush_subnormals=False), False
    for sample in itertools.islice((sample for sample in samples if not sample.passes(keeping)), _CALLS):
        if any(Standard(keeping).judge(each, sample.outputs()).passed for each in _flushed(sample.problem)):
            return "seen"
        expected, got = next(failed_outputs([sample], keeping))
        wrong, subnormal = expected.wrong(got), np.abs(expected.ideal) < expected.format.min_normal
        if wrong.any() and subnormal[wrong].all() and not got[wrong].any():
            kept = int(np.count_nonzero((got != 0) & (np.abs(got) < expected.format.min_normal) & ~expected.unbound))
            if not kept and np.abs(expected.ideal[wrong]).max() >= expected.format.min_normal / 2:
                return "seen"
            keeps_some |= kept >= LEAST_EVIDENCE
    return "in part" if keeps_some else "unseen"


def _flushed(problem: Problem) -> Iterator[Problem]:
    """With zeros for the subnormals of each input in turn, and of all."""
    flushed = {}
    for name, array in problem.arguments.items():
        if isinstance(array, np.ndarray) and array.dtype.name in FLOAT_DTYPES:
            values = problem.values(name)
            if (lost := (values != 0) & (np.abs(values) < float_format(array.dtype.name).min_normal)).any():
                flushed[name] = store(np.where(lost, 0.0, values), array.dtype.name)
                yield problem.changed(**{name: flushed[name]})
    if len(flushed) > 1:
        yield problem.changed(**flushed)
