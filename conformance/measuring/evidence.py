"""What the errors themselves say of a field, beyond fitting under its limits."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from conformance.api import Numerics
from conformance.diagnosis.factors import common_factor, factor_range
from conformance.formats import FLOAT32, FloatFormat, Groups, float_format, store
from conformance.measuring.samples import Bench, Sample
from conformance.op import Comparison, Problem

_BLOCKS, _WHOLE_ROW = (16, 32, 64, 128, 256, 512), 1 << 20
_SIZES = {"k": 1024, "m": 8, "n": 64}
# A limit allows for up to about twenty roundings, so one of them takes up at least this share.
_LEAST_SHARE = 0.04
# In units of the type. Twenty roundings in random directions come to under half of the first. Softmax weights in
# FP8 come to more than the second, and 16-bit attention to under half of it.
_MOST_UNITS, _MOST_IN_SOFTMAX = 4.5, 2.5


def activation_block(bench: Bench) -> int | None:
    """The longest block whose int8 roundings are the very errors that some format of the kernel makes."""
    blocks = (_block_of(bench, problem) for problem in bench.variants("normal", _SIZES))
    return max(filter(None, blocks), default=None)


def _block_of(bench: Bench, problem: Problem) -> int | None:
    name, op, outputs = problem.op.arguments[0], problem.op, bench.call(problem)
    x, (exact, got) = problem.values(name), op.compare(problem, outputs, Numerics())[0]
    if not exact.wrong(got).any():
        return None
    errors, fits = got - exact.estimate.value, {}
    lengths = {*_BLOCKS, max(getattr(problem.params, "group_size", None) or 0, _BLOCKS[0])}
    for block in (*sorted(length for length in lengths if length < x.shape[1]), _WHOLE_ROW):
        groups = Groups(x.shape, 1, block)
        step = groups.spread(groups.amax(x)) / 127
        rounded = problem.changed(**{name: store(np.rint(x / step) * step, "float32")})
        predicted = op.compare(rounded, outputs, Numerics())[0][0].estimate.value - exact.estimate.value
        correlation = np.vdot(errors, predicted) / np.linalg.norm(errors) / np.linalg.norm(predicted)
        if 0.6 < np.vdot(errors, predicted) / np.vdot(predicted, predicted) < 1.4 and correlation > 0.4:
            fits[block] = correlation
    return max(fits, key=lambda block: fits[block], default=None)


def stand_ins(samples: Sequence[Sample], known: Sequence[float]) -> list[float]:
    """The scales that it returns in place of smaller ones; as one of the `known` values, if that is as good."""
    found: list[float] = []
    for sample in samples:
        expected, got = sample.judge(Numerics()).comparisons[0]
        raised = got[(got > 1.02 * expected.estimate.value) & np.isfinite(got) & expected.wrong(got)]
        if raised.size:
            least = float(str(np.float32(raised.min())))
            found += [*(value for value in known if abs(value / least - 1) < 2.0**-7), least]
    return list(dict.fromkeys(found))[:3]


def wrong_constant(samples: Sequence[Sample], tighter: Numerics) -> str | None:
    """The one factor by which most samples miss the limits of a `tighter` arithmetic. No rounding is so steady."""
    failed = list(itertools.islice(_failed(samples, tighter), 12))
    ranges = [each for pair in failed if (each := factor_range(*pair))]
    # A bias, which the factor does not reach, leaves some samples out.
    alike = max(([each for each in ranges if each[0] <= low <= each[1]] for low, _ in ranges), key=len, default=[])
    return common_factor(failed[0][0].name, alike) if len(alike) >= max(3, len(failed) / 2) else None


def _failed(samples: Sequence[Sample], numerics: Numerics) -> Iterator[Comparison]:
    for sample in (sample for sample in samples if not sample.passes(numerics)):
        comparisons = sample.judge(numerics).comparisons
        yield next((pair for pair in comparisons if pair[0].wrong(pair[1]).any()), comparisons[0])


def loses_more(sample: Sample, numerics: Numerics) -> bool:
    """Whether the errors on ordinary data are too large for 16-bit roundings, where nothing coarser is declared.

    Limits must allow for the worst order of many roundings, so 8-bit weights or a fault may still fit under them.
    """
    formats = [float_format(numerics.intermediates), float_format(numerics.probabilities)]
    is_coarser = numerics.activation_block or numerics.operands or numerics.accumulator_bits < FLOAT32.precision
    if is_coarser or not sample.is_ordinary or min(fmt.bits for fmt in formats) != 16:
        return False
    expected, got = sample.judge(numerics).comparisons[0]
    unit = max(fmt.unit for fmt in (*formats, expected.format) if isinstance(fmt, FloatFormat))
    most = _MOST_IN_SOFTMAX if "probabilities" in sample.problem.op.relaxations else _MOST_UNITS
    return min(got.shape[-1], got.size // got.shape[-1]) >= 8 and expected.distance(got) > most * unit


def loses_its_bits(sample: Sample, numerics: Numerics) -> bool:
    """Whether some error, before the output's own rounding, is as large as the narrow types make one."""
    return any(
        measure.check == "elements" and measure.share >= _LEAST_SHARE for measure in sample.judge(numerics).measures
    )
