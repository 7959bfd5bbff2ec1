"""The judge against answers worked out by hand, and each error model's centre against the judge."""

import math

import numpy as np
import pytest

from conformance import Numerics
from conformance.cases.inputs import build_problems
from conformance.cases.suites import make_case
from conformance.formats.dtypes import load, numpy_dtype
from conformance.formats.groups import Groups
from conformance.formats.mx import MX_FORMATS
from conformance.formats.numbers import E2M1, E4M3FN, INT8
from conformance.formats.packing import pack_int32
from conformance.references.numpy import attention, awq, fp8, integer, mx, nvfp4


def centre(problem):
    """The exact values that an op's error model expects."""
    outputs = tuple(np.zeros(output.shape, numpy_dtype(output.dtype)) for output in problem.op.outputs(problem))
    with np.errstate(all="ignore"):
        return [expected.estimate.value for expected, _ in problem.op.compare(problem, outputs, Numerics())]


def test_fp8_scales_each_token_and_rounds_ties_to_even():
    x = np.array([[896.0, 34.0, 38.0], [0.0, 0.0, 0.0]])
    q, scale = fp8.fp8_quant(x, E4M3FN, Groups.of(x.shape, "token"))
    assert scale.tolist() == [[2.0], [0.0]]
    assert q.tolist() == [[448.0, 16.0, 20.0], [0.0, 0.0, 0.0]]


def test_fp8_saturates_under_an_upper_bound():
    x = np.array([[-5000.0, 224.0]])
    q, scale = fp8.fp8_quant(x, E4M3FN, Groups.of(x.shape, "tensor"), scale_ub=224.0)
    assert (q.tolist(), scale.item()) == ([[-448.0, 448.0]], 0.5)


@pytest.mark.parametrize(
    ("amax", "exponents"),
    [
        (4.0, (0, 0, 0, 0)),
        (4.5, (0, 0, 1, 0)),
        (6.0, (0, 0, 1, 0)),
        (6.5, (0, 0, 1, 1)),
        (7.0, (0, 1, 1, 1)),
        (7.9999995, (0, 1, 1, 1)),
        (0.25, (-4, -4, -4, -4)),
    ],
)
def test_mxfp4_exponent_under_each_rule(amax, exponents):
    rules = ("floor", "even", "ceil", "rceil")
    assert tuple(mx.scale_exponent(np.array(amax), E2M1, rule) for rule in rules) == exponents


def test_mxfp4_packs_the_first_element_low():
    x = np.zeros((1, 32))
    x[0, :4] = 12.0, -1.0, 5.0, 2.5
    packed, scale = mx.mx_quant(x, MX_FORMATS["mxfp4"], "floor")
    assert scale.tolist() == [[128]]
    assert packed[0, :2].tolist() == [0x97, 0x24]
    assert mx.mx_dequant(packed, scale, E2M1)[0, :4].tolist() == [12.0, -1.0, 4.0, 2.0]


def test_nvfp4_codes_are_taken_under_the_rounded_scale():
    x = np.zeros((1, 16))
    x[0, :2] = 3.15, 1.3  # the scale 1.05 rounds to 1
    packed, scale = nvfp4.nvfp4_quant(x, 0.5)
    assert scale.item() == 1.0
    assert nvfp4.nvfp4_dequant(packed, scale, 0.5)[0, :2].tolist() == [3.0, 1.5]


def test_asymmetric_int8_spans_the_range_with_zero():
    x = np.array([[-55.0, 0.0, 200.0], [51.0, 102.0, 510.0]])
    codes, scale, zero_point = integer.quantize(x, Groups.of(x.shape, "token"), INT8, asymmetric=True)
    assert (scale.ravel().tolist(), zero_point.ravel().tolist()) == ([1.0, 2.0], [-73.0, -128.0])
    assert codes.tolist() == [[-128.0, -73.0, 127.0], [-102.0, -77.0, 127.0]]


def test_awq_nibbles_hold_the_even_columns_first():
    weight = np.array([[0x76543210]], np.int32)
    zeros = pack_int32(np.ones((1, 8), np.uint8))
    assert awq.dequantize(weight, np.full((1, 8), 2.0), zeros).tolist() == [[-2, 6, 0, 8, 2, 10, 4, 12]]


def test_attention_is_aligned_bottom_right():
    q, k = np.ones((2, 1, 1)), np.log([1.0, 3.0, 4.0]).reshape(3, 1, 1)
    v = np.array([8.0, 4.0, 1.0]).reshape(3, 1, 1)
    output, lse = attention.attention(q, k, v, np.array([0, 2]), np.array([0, 3]), 1.0)
    assert output.ravel() == pytest.approx([5.0, 3.0])
    assert lse.ravel() == pytest.approx([math.log(4), math.log(8)])


@pytest.mark.parametrize("pattern", ["wide", "first_gemm", "second_gemm"])
def test_the_moe_model_is_centred_on_the_judge(pattern):
    case = make_case("awq_moe", pattern, m=140, n=32, k=32, group_size=32, experts=3, expert_map=True)
    (problem,) = build_problems(case, 0)
    given = problem.arguments
    w13, w2 = ((given[name], load(given[f"{name}_scales"]), given[f"{name}_zeros"]) for name in ("w13", "w2"))
    ids = awq.local_ids(given["topk_ids"], given["expert_map"])
    judged = awq.awq_moe(load(given["x"]), w13, w2, load(given["topk_weights"]), ids)
    assert judged.any()
    np.testing.assert_allclose(centre(problem)[0], judged, rtol=1e-9, atol=1e-12)


def test_the_attention_model_is_centred_on_the_judge():
    case = make_case("mla_prefill", lengths=[3, 0, 140], key_lengths=[7, 2, 140], descale=True, return_lse=True)
    (problem,) = build_problems(case, 0)
    given = problem.arguments
    q, k, v = (load(given[name]) * given[f"{name}_scale"] for name in "qkv")
    judged = attention.attention(q, k, v, given["cu_seqlens"], given["cu_seqlens_k"], given["softmax_scale"])
    for ours, theirs in zip(centre(problem), judged, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)
