import numpy as np
import pytest

from conformance.api import Numerics
from conformance.bounds.estimate import Arithmetic, Estimate
from conformance.bounds.limits import Expected, check_elements
from conformance.bounds.sums import Weights, dot, quantum
from conformance.formats.numbers import BFLOAT16, E4M3FN, FLOAT16, FLOAT32
from conformance.judging.statistics import check_statistics, measured_gain

MATRIX = ("row", "column")


def expect(value, fmt=FLOAT16, bound=0.0, variance=0.0, **rest):
    return Expected("output", MATRIX, Estimate(np.atleast_2d(value), bound, variance), fmt, **rest)


def passes(expected, got):
    got = np.atleast_2d(got)
    return all(measure.passed for measure in [check_elements(expected, got), *check_statistics(expected, got)])


def test_a_tie_has_one_answer_without_slack_and_two_with_it():
    assert passes(expect(17.0, E4M3FN), 16.0)
    assert not passes(expect(17.0, E4M3FN), 18.0)
    assert passes(expect(17.0, E4M3FN, bound=1e-6), 18.0)
    assert not passes(expect(17.0, E4M3FN, bound=1e-6), 20.0)


def test_overflow_is_inf_unless_the_output_saturates():
    assert passes(expect(7e4), np.inf) and not passes(expect(7e4), 65504.0)
    assert passes(expect(7e4, saturate=True), 65504.0) and not passes(expect(7e4, saturate=True), np.inf)


def test_nan_passes_only_where_it_is_expected_or_excused():
    assert not passes(expect(1.0, bound=10.0), np.nan)
    assert passes(expect(np.nan), np.nan) and not passes(expect(np.nan), 0.0)
    assert passes(expect(1.0, may_overflow=True), np.nan) and not passes(expect(1.0, may_overflow=True), 2.0)


def test_quantum_is_the_greatest_power_of_two_that_divides_a_row():
    rows = np.array([[6.0, -20.0, 0.0], [0.375, 8.0, 1.0], [4.0, 16.0, -64.0], [0.0, 0.0, 0.0]])
    assert quantum(rows).tolist() == [2.0, 0.125, 4.0, np.inf]


@pytest.mark.parametrize(("noise", "gain", "failing"), [(1, 1, []), (1.6, 1, ["noise"]), (0.5, 1.002, ["gain"])])
def test_statistics_see_what_no_single_element_shows(noise, gain, failing):
    rng = np.random.default_rng(0)
    value = rng.standard_normal((256, 256))
    expected = expect(value, FLOAT32, variance=np.full(value.shape, 1e-4), statistical=True)
    got = gain * value + noise * 0.01 * rng.uniform(-(3**0.5), 3**0.5, value.shape)
    assert check_elements(expected, got).passed
    assert [measure.check for measure in check_statistics(expected, got) if not measure.passed] == failing
    assert measured_gain(expected, got) == (pytest.approx(gain, abs=1e-4) if gain != 1 else None)


def running_sum(x, w, step, fmt):
    total = 0.0
    for start in range(0, x.shape[1], step):
        total = fmt.round(total + x[:, start : start + step] @ w[:, start : start + step].T)
    return total


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize(
    ("numerics", "step", "fmt", "legal"),
    [
        (Numerics(), 1, FLOAT32, True),
        (Numerics(intermediates="bfloat16"), 256, BFLOAT16, True),
        (Numerics(), 256, BFLOAT16, False),
    ],
)
def test_sums_are_held_to_the_declared_arithmetic(dense, numerics, step, fmt, legal):
    rng = np.random.default_rng(1)
    x, w = (FLOAT16.round(rng.standard_normal((48, 1024))) for _ in range(2))
    estimate = dot(Arithmetic(numerics, dense), Estimate(x), Weights(w))
    expected = Expected("output", MATRIX, estimate, FLOAT32, statistical=dense)
    assert passes(expected, running_sum(x, w, step, fmt)) == legal
