"""Roundings that real GPU kernels make, on the least inputs that show them."""

import math

import pytest
import torch

from conformance import Numerics, assert_output
from conformance.cases.ids import parse_id
from conformance.cases.tasks import tasks_of
from conformance.engine.runner import Runner


@pytest.mark.parametrize(("gain", "legal"), [(1, True), (1 + 2**-18, False)])
def test_a_bounded_scale_may_come_from_a_reciprocal(gain, legal):
    x, bound = torch.tensor([[32.0, 8.0]]), torch.tensor([[12.3]])
    scale = bound * (1 / torch.tensor(240.0))
    assert scale != bound / 240
    result = torch.tensor([[240.0]]).to(torch.float8_e4m3fnuz), scale * gain
    if legal:
        assert_output("act_quant", result, x=x, scale_ub=12.3)
    else:
        with pytest.raises(AssertionError, match="scale"):
            assert_output("act_quant", result, x=x, scale_ub=12.3)


@pytest.mark.parametrize(
    ("intermediates", "v_scale", "legal"),
    [("float16", 2.0**-10, True), ("float16", 2.0**-6, False), ("float32", 2.0**-10, False)],
)
def test_a_weight_times_its_values_scale_may_underflow_float16(intermediates, v_scale, legal):
    """The second of two keys has a weight of 2^-16, and the kernel loses the channel that it alone has."""
    k, v = torch.zeros(2, 1, 2, 1, 4, dtype=torch.int8)
    k[0, 1, 0, 0], v[0, 0, 0, 0], v[0, 1, 0, 1] = -16, 127, 127
    given = {"k_cache": k, "v_cache": v, "k_scale": torch.ones(1, 2, 1), "v_scale": torch.full((1, 2, 1), v_scale)}
    for name, values in {"block_table": [[0]], "cu_seqlens": [0, 1], "seq_lens": [2]}.items():
        given[name] = torch.tensor(values, dtype=torch.int32)
    given |= {"q": torch.ones(1, 1, 4).half(), "softmax_scale": math.log(2)}
    given["numerics"] = Numerics(probabilities="float16", intermediates=intermediates)
    result = (v[0, :1] * v_scale).half()
    if intermediates == "float16":
        assert (torch.tensor(2.0**-16 * v_scale).half() == 0) == legal
    if legal:
        assert_output("paged_attention", result, **given)
    else:
        with pytest.raises(AssertionError, match="got 0"):
            assert_output("paged_attention", result, **given)


def test_outliers_that_keep_the_greatest_code_are_no_error_of_gain(pool):
    backends = pool.inspect(["conformance.selfcheck.catalogue:moe_in_own_type"])
    (task,) = tasks_of(parse_id("moe-int8-channel-a_int8-silu-bfloat16-m133-n384-k512-e4-top2-outliers"), backends)
    result = Runner(pool).run(task)
    assert result.status == "passed", result.message
