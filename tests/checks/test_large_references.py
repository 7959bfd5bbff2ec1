"""A large reference is worked out in pieces, and its errors in float32. Its limits are those of the plain way."""

import numpy as np
import pytest

from conformance.api import Numerics
from conformance.bounds import Arithmetic, Estimate, Expected, Weights, check_elements, dot, limits, sums
from conformance.cases import build_problems
from conformance.cases.suites import make_case
from conformance.formats import FLOAT16, FP8_FORMATS, float_format, numbers
from conformance.judging.statistics import check_statistics
from conformance.ops.attention import model as attention

NEVER = 1 << 60


def plainly(monkeypatch):
    for module, name in [(sums, "_LEAST_LARGE"), (sums, "_SLAB"), (attention, "_LEAST_LOGITS")]:
        monkeypatch.setattr(module, name, NEVER)
    monkeypatch.setattr(sums, "_LEAST_FOR_THREADS", NEVER)


def in_small_pieces(monkeypatch):
    for name in ("_LEAST_LARGE", "_SLAB"):
        monkeypatch.setattr(sums, name, 1)
    monkeypatch.setattr(sums, "_LEAST_FOR_THREADS", 400_000)  # which the case of scaled_mm reaches
    monkeypatch.setattr(sums, "_MOST_SLAB_ROWS", 24)
    monkeypatch.setattr(attention, "_LEAST_LOGITS", 1)


def both_ways(monkeypatch, compute):
    results = []
    for way in (plainly, in_small_pieces):
        way(monkeypatch)
        with np.errstate(all="ignore"):
            results.append(compute())
    return results


NUMERICS = [
    Numerics(),
    Numerics(intermediates="bfloat16", probabilities="bfloat16"),
    Numerics(activation_block=32, intermediates="float16", probabilities="e4m3fn"),
    Numerics(accumulator_bits=14, promote_every=128, flush_subnormals=True),
]
SHAPES = {
    "awq_moe": {"m": 9, "n": 128, "k": 128, "experts": 2, "group_size": 32, "dtype": "bfloat16"},
    "scaled_mm": {"m": 33, "n": 70, "k": 200, "format": "int8", "a_zero": True, "granularity": "token"},
    "gguf_matmul": {"m": 5, "n": 64, "k": 512, "qtype": "Q2_K", "dtype": "bfloat16"},
    "mla_prefill": {"heads": 2, "lengths": [70, 3], "return_lse": True},
}


@pytest.mark.parametrize("op", SHAPES)
def test_every_pattern_keeps_its_limits(monkeypatch, op):
    patterns = make_case(op, **SHAPES[op]).op.patterns
    for name in (name for name, pattern in patterns.items() if not pattern.examiner):
        problem = build_problems(make_case(op, name, **SHAPES[op]), 0)[0]
        for numerics in NUMERICS:
            results = both_ways(monkeypatch, lambda: problem.op.expect(problem, numerics))  # noqa: B023
            for plain, pieced in zip(
                *([each] if isinstance(each, Expected) else each for each in results), strict=True
            ):
                differ = ~np.isclose(pieced.slack, plain.slack, rtol=1e-4, atol=0)
                # A probe's limit ends on the grid of the intermediates' type, and at a tie may move by a step of that.
                step = float_format(numerics.intermediates).ulp(np.abs(plain.estimate.value) + plain.slack)
                assert not (problem.dense and differ.any()), (name, numerics)
                change = np.abs(pieced.slack[differ] - plain.slack[differ])
                assert np.all(change <= 1.001 * step[differ]), (name, numerics)
                moved = np.abs(np.nan_to_num(pieced.estimate.value - plain.estimate.value))
                assert np.all(moved <= 1e-6 * plain.slack)


@pytest.mark.parametrize("x_size", [1e-38, 1, 1e38])
@pytest.mark.parametrize("w_size", [1e-30, 1e-8, 1, 1e30])
def test_sizes_whose_squares_float32_cannot_hold(monkeypatch, x_size, w_size):
    rng = np.random.default_rng(0)
    x, w = x_size * rng.standard_normal((40, 96)), w_size * rng.standard_normal((50, 96))
    x[1], w[2] = 0, 0
    x[3, 1:], w[30, 0] = x[3, 1:] * 1e-30, 0  # all of one output comes from the least of its activations
    activations = Estimate(x, 1e-7 * np.abs(x), 1e-14 * x**2)
    plain, pieced = both_ways(monkeypatch, lambda: dot(Arithmetic(Numerics(), dense=True), activations, Weights(w)))
    for one, other in zip(plain.errors, pieced.errors, strict=True):
        np.testing.assert_allclose(other, one, rtol=1e-4)


@pytest.mark.parametrize("fault", [0, 3e-4, 1e-2])
def test_an_output_is_judged_alike_in_bands(monkeypatch, fault):
    rng = np.random.default_rng(0)
    value = rng.standard_normal((300, 70))
    got = FLOAT16.round(value * (1 + fault) + 3e-5 * rng.standard_normal(value.shape))
    got[7] = np.nan

    def measures(piece):
        monkeypatch.setattr(limits, "PIECE", piece)
        free = np.arange(300)[:, None] == 7
        expected = Expected("y", ("row", "column"), Estimate(value, 1e-6, 1e-9), FLOAT16, free=free, statistical=True)
        found = [check_elements(expected, got), *check_statistics(expected, got)]
        return [*(measure.share for measure in found), expected.relative_error(got)]

    assert measures(500) == pytest.approx(measures(NEVER), rel=1e-9)
    assert (max(measures(500)[:3]) > 1) == bool(fault)


@pytest.mark.parametrize("fmt", [FLOAT16, numbers.BFLOAT16, numbers.E2M1, *FP8_FORMATS.values()], ids=lambda f: f.name)
def test_the_short_way_to_encode_finite_values(fmt):
    points = fmt.magnitudes
    ties = (points[1:] + points[:-1]) / 2
    sizes = np.concatenate([points, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e-300]])
    values = np.concatenate([sizes, -sizes])
    assert np.array_equal(fmt.encode(values), fmt._encode_any(False, values))
    assert np.array_equal(fmt.decode(fmt.encode(values)), fmt.round(values))
