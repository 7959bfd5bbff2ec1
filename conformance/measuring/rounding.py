"""Whether errors that fit under a narrow type's limits are that type's roundings."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Expected
from conformance.diagnosis.factors import factor_range
from conformance.formats import FLOAT32, Array, FloatFormat, float_format, store
from conformance.measuring.samples import Sample, failed_outputs
from conformance.op import Comparison, Problem

# A limit allows for up to about twenty roundings, so one of them takes up at least this share.
_LEAST_SHARE = 0.04
# In units of the type. Twenty roundings in random directions come to under half of the first. Softmax weights in
# FP8 come to more than the second, and 16-bit attention to under half of it.
_MOST_UNITS, _MOST_IN_SOFTMAX = 4.5, 2.5
# Rounding to nearest errs both ways. One scale may round one way, but not those of so many calls.
_ONE_WAY, _CALLS, _MOST = 0.97, 10, 0.7
_LEAST_ELEMENTS = 128
_PLAIN = ("normal", "uniform", "outliers")
# Four units of bfloat16 draw every rounding anew, and leave a wrong function or index much as it was.
_JITTER, _PERSISTENT, _JITTERED = 2.0**-5, 0.75, ("float32", "float16", "bfloat16")


def loses_more(sample: Sample, numerics: Numerics) -> bool:
    """Whether the errors on ordinary data are too large for 16-bit roundings, where nothing coarser is declared.

    Limits must allow for the worst order of many roundings, so 8-bit weights or a fault may still fit under them.
    """
    formats = [float_format(numerics.intermediates), float_format(numerics.probabilities)]
    is_coarser = numerics.activation_block or numerics.operands or numerics.accumulator_bits < FLOAT32.precision
    if is_coarser or not (sample.is_ordinary and sample.problem.dense) or min(fmt.bits for fmt in formats) != 16:
        return False
    expected, got = sample.judge(numerics).comparisons[0]
    unit = max(fmt.unit for fmt in (*formats, expected.format) if isinstance(fmt, FloatFormat))
    most = _MOST_IN_SOFTMAX if "probabilities" in sample.problem.op.relaxations else _MOST_UNITS
    return min(got.shape[-1], got.size // got.shape[-1]) >= 8 and expected.distance(got) > most * unit


def against_rounding(samples: Sequence[Sample], numerics: Numerics, tighter: Sequence[Numerics]) -> str:
    """Why errors that fit under a narrow type, and under none of the `tighter` ones, are not its roundings.

    Roundings show on an op's probes, or on several kinds of plain data. A fault that hides under them keeps to a few
    inputs, or errs one way.
    """
    op = samples[0].problem.op

    def needing(patterns: Sequence[str]) -> Iterator[Sample]:
        return (s for s in samples if s.pattern in patterns and not any(map(s.passes, tighter)))

    patterns = dict.fromkeys([*op.exact_patterns, next(iter(op.patterns)), *_PLAIN])
    telling = [sample for pattern in patterns for sample in itertools.islice(needing([pattern]), _CALLS)]
    clear = {sample.pattern for sample in telling if _loses_its_bits(sample, numerics)}
    if not (clear.intersection(op.exact_patterns) or len(clear) > bool(op.exact_patterns)):
        return (
            "they are too small for that type"
            if telling and not clear
            else "it is exact on most data that the type would round"
        )
    is_truncating = numerics.accumulator_bits < FLOAT32.precision or numerics.activation_block
    groups = (
        telling,
        *(itertools.islice(needing(each), 3 * _CALLS) for each in (op.exact_patterns, list(op.patterns))),
    )
    if not is_truncating and any(_is_one_way(list(failed_outputs(group, tighter[0]))) for group in groups):
        return "they all go one way, which roundings to nearest do not"
    if not is_truncating and any(_persistence(each) > _PERSISTENT for each in _to_jitter(telling, numerics)):
        return "they stay as they are when its inputs move by a few units of that type"
    return ""


def _loses_its_bits(sample: Sample, numerics: Numerics) -> bool:
    return any(each.check == "elements" and each.share >= _LEAST_SHARE for each in sample.judge(numerics).measures)


def _is_one_way(failed: Sequence[Comparison]) -> bool:
    """A call with one scale has one rounding of it, and so counts for little."""
    ways = [(way, pair) for pair in failed if (way := _ways(*pair)).size]
    roundings = sum(1 if factor_range(*pair) else min(way.shape[1] // 4 + 1, _CALLS) for way, pair in ways)
    shares = np.mean([way.mean(axis=1) for way, _ in ways] or [0.5], axis=0)
    return bool(roundings > _CALLS and np.any(np.maximum(shares, 1 - shares) > _ONE_WAY))


def _ways(expected: Expected, got: Array) -> Array:
    """For each wrong element, whether it is too high, and whether it is too far from zero."""
    wrong = expected.wrong(got) & np.isfinite(got)
    seen, value = got[wrong], expected.estimate.value[wrong]
    return np.stack([seen > value, np.abs(seen) > np.abs(value)])


def _to_jitter(telling: Sequence[Sample], numerics: Numerics) -> Iterator[Sample]:
    """One sum of each pattern, if all that it may round lies in float inputs.

    `exact` has no weights to round, and `one_hot` would show their roundings in an output of a finer type.
    """
    precision, needing = float_format(numerics.intermediates).precision, {each.pattern for each in telling}
    by_pattern = {each.pattern: each for each in reversed(telling) if each.outputs()[0].size >= _LEAST_ELEMENTS}
    for sample in by_pattern.values():
        tensors, floats = sample.problem.params.input_tensors, _floats(sample.problem)
        weights = {name for name, tensor in tensors.items() if tensor.is_scale} or tensors.keys()
        is_finer = "one_hot" in sample.problem.op.patterns.keys() - needing and _precision(sample) > precision
        is_covered = weights <= set(floats) or is_finer or (sample.pattern == "exact" and "one_hot" not in by_pattern)
        if is_covered and sample.problem.params.flops() and sample.problem.op.arguments[0] in floats:
            yield sample


def _precision(sample: Sample) -> int:
    return float_format(sample.outputs()[0].dtype.name).precision


def _floats(problem: Problem) -> list[str]:
    return [name for name, tensor in problem.params.input_tensors.items() if tensor.dtype in _JITTERED]


def _persistence(sample: Sample) -> float:
    """How alike its errors are after every float input is jittered."""
    problem, rng = sample.problem, np.random.default_rng(0)
    jittered = {
        name: store(values * rng.uniform(1 - _JITTER, 1, values.shape), problem.arguments[name].dtype.name)
        for name, values in ((name, problem.values(name)) for name in _floats(problem))
    }
    errors = []
    for each in (sample, Sample(sample.title, problem.changed(**jittered), sample.call)):
        expected, got = each.judge(Numerics()).comparisons[0]
        errors.append(np.nan_to_num(got - expected.ideal, posinf=0, neginf=0))
    size = np.abs(expected.ideal) + np.sqrt(np.mean(expected.ideal**2))
    one, other = (np.nan_to_num(each / size) for each in errors)
    if np.unique(one * other).size < _LEAST_ELEMENTS // 2:
        return 0.0
    return float(np.nan_to_num(np.vdot(one, other) / np.linalg.norm(one) / np.linalg.norm(other)))
