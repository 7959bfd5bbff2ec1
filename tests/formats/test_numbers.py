"""Our rounding and codes against two independent libraries, on every code and every 16-bit input."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats as gformats
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.formats.dtypes import load, store
from conformance.formats.mx import decode_e8m0
from conformance.formats.numbers import BFLOAT16, FLOAT16, FLOAT32, FLOAT_FORMATS, INT8, binade

ML_DTYPES = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "e4m3fn": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
GFLOAT = {
    "float16": gformats.format_info_binary16,
    "bfloat16": gformats.format_info_bfloat16,
    "e4m3fn": gformats.format_info_ocp_e4m3,
    "e5m2": gformats.format_info_ocp_e5m2,
    "e2m3": gformats.format_info_ocp_e2m3,
    "e3m2": gformats.format_info_ocp_e3m2,
    "e2m1": gformats.format_info_ocp_e2m1,
}
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_16_bit_value():
    codes = np.arange(1 << 16, dtype=np.uint16)
    return np.concatenate([codes.view(kind).astype(np.float32) for kind in (np.float16, ml_dtypes.bfloat16)])


def around_every_tie(fmt, dtype):
    """Each midpoint between two values, the one past the maximum too, with its neighbours in `dtype`."""
    ties = np.asarray(fmt.magnitudes + fmt.ulp(fmt.magnitudes) / 2, dtype)
    near = np.concatenate([ties, np.nextafter(ties, dtype(0)), np.nextafter(ties, dtype(np.inf))])
    return np.concatenate([near, -near])


def assert_same(got, expected):
    """Equal values, NaN in the same places, and zeros of the same sign."""
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def test_every_format_has_a_peer():
    assert FLOAT_FORMATS.keys() == {*ML_DTYPES, "float32"}


@pytest.mark.parametrize("name", ML_DTYPES)
def test_every_code_decodes_as_in_ml_dtypes(name):
    fmt = FLOAT_FORMATS[name]
    codes = np.arange(1 << fmt.bits).astype(fmt.code_type)
    assert_same(fmt.decode(codes), codes.view(ML_DTYPES[name]).astype(np.float64))
    info = ml_dtypes.finfo(ML_DTYPES[name])
    expected = (info.max, info.smallest_normal, info.smallest_subnormal)
    assert (fmt.max, fmt.min_normal, fmt.min_subnormal) == tuple(map(float, expected))


@pytest.mark.parametrize("name", GFLOAT)
def test_every_code_decodes_as_in_gfloat(name):
    codes = np.arange(1 << FLOAT_FORMATS[name].bits)
    assert_same(FLOAT_FORMATS[name].decode(codes), gfloat.decode_ndarray(GFLOAT[name], codes))


@pytest.mark.parametrize("name", ML_DTYPES)
def test_every_16_bit_input_and_every_tie_encodes_as_in_ml_dtypes(name):
    fmt = FLOAT_FORMATS[name]
    x = np.concatenate([every_16_bit_value(), around_every_tie(fmt, np.float32)])
    x = x[~np.isnan(x)] if fmt.specials == "none" else x
    theirs, ours = x.astype(ML_DTYPES[name]), fmt.encode(x)
    is_nan = np.isnan(theirs.astype(np.float64))
    np.testing.assert_array_equal(np.isnan(fmt.decode(ours)), is_nan)
    np.testing.assert_array_equal(ours[~is_nan], theirs.view(fmt.code_type)[~is_nan])


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("name", GFLOAT)
def test_every_16_bit_input_and_every_float64_tie_rounds_as_in_gfloat(name, saturate):
    fmt = FLOAT_FORMATS[name]
    x = np.concatenate([every_16_bit_value().astype(np.float64), around_every_tie(fmt, np.float64)])
    x = x[np.isfinite(x)]
    expected = gfloat.round_ndarray(GFLOAT[name], x, sat=saturate or fmt.specials == "none")
    assert_same(fmt.decode(fmt.encode(x, saturate=saturate)), expected)


def test_every_e8m0_code():
    codes = np.arange(256, dtype=np.uint8)
    assert_same(decode_e8m0(codes), codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float64))
    assert_same(decode_e8m0(codes), gfloat.decode_ndarray(gformats.format_info_ocp_e8m0, codes.astype(int)))


def test_float32_agrees_with_the_hardware():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 1 << 32, 100_000, dtype=np.uint32)
    values = codes.view(np.float32).astype(np.float64)
    assert_same(FLOAT32.decode(codes), values)
    x = values * rng.uniform(0.5, 2, len(values))
    assert_same(FLOAT32.round(x), x.astype(np.float32).astype(np.float64))


def test_a_float64_is_rounded_once():
    just_over_a_tie = 1 + 2.0**-8 + 2.0**-40
    assert BFLOAT16.round(just_over_a_tie) == 1 + 2.0**-7
    assert FLOAT16.round(65519.999999) == 65504


@pytest.mark.parametrize("name", ["float16", "bfloat16", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_stored_arrays_carry_the_dtype_and_load_back(name):
    values = FLOAT_FORMATS[name].magnitudes
    stored = store(values, name)
    assert stored.dtype == ML_DTYPES[name]
    assert_same(load(stored), values)


@seeded
@given(st.sampled_from(sorted(ML_DTYPES)), st.floats(allow_nan=False), st.floats(allow_nan=False))
def test_saturating_rounding_is_nearest_monotonic_and_idempotent(name, a, b):
    fmt = FLOAT_FORMATS[name]
    low, high = fmt.round(sorted([a, b]), saturate=True)
    assert low <= high
    assert fmt.round(low) == low
    target = min(abs(min(a, b)), fmt.max)
    assert abs(abs(low) - target) == np.abs(fmt.magnitudes - target).min()


@seeded
@given(st.floats(-1e6, 1e6))
def test_integers_round_to_even_and_saturate(x):
    assert INT8.round(x) == max(-128, min(127, round(x)))


@seeded
@given(st.floats(min_value=2.0**-1022, allow_infinity=False))
def test_binade_is_the_power_of_two_below(x):
    assert binade(-x) == 2.0 ** (np.frexp(x)[1] - 1.0)
