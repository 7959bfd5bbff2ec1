"""Each model of a reported bug is wrong under its trigger, and right on a similar input without it."""

import re

import pytest
import torch

from conformance.backends.torch.gguf_blocks import LAYOUTS
from conformance.executors.inspection import inspect_backend, named_arguments
from conformance.ops import get_op
from conformance.selfcheck.catalogue import all_kernels
from conformance.selfcheck.catalogue.reported.base import right
from conformance.selfcheck.kernels.steps import BF16, F16, F32, put

E4M3 = torch.float8_e4m3fn
REPORTED = {name: kernel for name, kernel in all_kernels().items() if "_reported_" in name}


def normal(*shape, dtype=F32):
    return torch.randn(shape).to(dtype)


def octets(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def scales(*shape, dtype=F32):
    return ((1 + torch.rand(shape)) / 64).to(dtype)


def row(*values, length=32):
    return torch.tensor([[*values] + [0.0] * (length - len(values))])


def fp8_quant(x, format="e4m3fn", granularity="token", **rest):
    return {"x": x, "format": format, "granularity": granularity, **rest}


def fp8_codes(*codes):
    q = torch.tensor([codes], dtype=torch.uint8).view(E4M3)
    return {"q": q, "scale": scales(1, 1), "format": "e4m3fn", "granularity": "tensor", "out_dtype": F32}


def cached(*slots):
    parts = {"k": normal(len(slots), 2, 16), "v": normal(len(slots), 2, 16), "k_scale": scales(1), "v_scale": scales(1)}
    return parts | {"slot_mapping": torch.tensor(slots), "slots": 16, "format": "e4m3fn", "granularity": "tensor"}


def block_product(m, k):
    a, b = normal(m, k, dtype=E4M3), normal(16, k, dtype=E4M3)
    parts = {"a": a, "a_scale": scales(m, k // 128), "b": b, "b_scale": scales(1, k // 128)}
    return parts | {"format": "e4m3fn", "granularity": "block", "out_dtype": BF16}


def int8_product(bound):
    a, b = torch.randint(-128, 128, (8, 33), dtype=torch.int8), torch.randint(-bound, bound, (8, 33), dtype=torch.int8)
    parts = {"a": a, "a_scale": scales(8, 1), "b": b, "b_scale": scales(8, 1), "bias": normal(8)}
    return parts | {"format": "int8", "granularity": "token", "out_dtype": F32}


def weight_only(m=2, dtype=F16, bias=None):
    parts = {"x": normal(m, 128, dtype=dtype), "weight": normal(64, 128, dtype=E4M3), "scale": scales(64, 1)}
    return parts | {"format": "e4m3fn", "granularity": "channel", "bias": bias}


def static_int8(x, zero_point):
    static = {"scale": torch.ones(1, 1), "zero_point": torch.tensor([[zero_point]], dtype=torch.int32)}
    return {"x": row(x), "scheme": "asymmetric", "granularity": "tensor", **static}


def int4_quant(x):
    return {"x": x, "format": "int4", "group_size": 64}


def mx_quant(*values):
    return {"x": row(*values), "format": "mxfp4", "scale_rule": "even"}


def e8m0(*codes):
    return torch.tensor([codes], dtype=torch.uint8)


def mx_dequant(*codes):
    return {"packed": octets(1, 16 * len(codes)), "scale": e8m0(*codes), "format": "mxfp4", "out_dtype": F32}


def mx_product(a_code):
    ones = torch.ones(1, 32).to(E4M3).view(torch.uint8)
    parts = {"a": ones, "a_scale": e8m0(a_code), "b": ones, "b_scale": e8m0(247)}
    return parts | {"a_format": "mxfp8_e4m3", "b_format": "mxfp8_e4m3", "out_dtype": F32}


def nvfp4_quant(x, global_scale):
    return {"x": x, "global_scale": torch.tensor([[global_scale]])}


def gguf_blocks(qtype, n, count):
    """Random blocks with a moderate scale."""
    head = torch.tensor([125], dtype=torch.uint8) if qtype == "MXFP4" else scales(1, dtype=F16).view(torch.uint8)
    blocks = put(octets(n, count, LAYOUTS[qtype][0]), (..., slice(len(head))), head)
    return {"blocks": blocks.flatten(1), "qtype": qtype}


def gguf_product(x, n=2, qtype="Q4_0"):
    return {"x": x, **gguf_blocks(qtype, n, x.shape[1] // 32)}


def layer(k, n, *experts):
    """The weights, scales and zeros for groups of 32."""
    weight, zeros = (octets(*experts, rows, n // 2).view(torch.int32) for rows in (k, k // 32))
    return weight, scales(*experts, k // 32, n, dtype=F16), zeros


def awq_product(m, n, k=64, experts=()):
    parts = dict(zip(("weight", "scales", "zeros"), layer(k, n, *experts), strict=True))
    return {"x": normal(m, k, dtype=F16), **parts, "group_size": 32}


def with_zero_points(word):
    return awq_product(2, 32) | {"zeros": torch.full((2, 4), word, dtype=torch.int32)}


def routes(m, topk):
    return ((torch.arange(m)[:, None] + torch.arange(topk)) % 2).int()


def expert_product(m, k):
    return awq_product(m, 64, k, experts=[2]) | {"topk_ids": routes(m, 2)}


def mixture(ids, expert_map=None):
    names = [f"{weight}{part}" for weight in ("w13", "w2") for part in ("", "_scales", "_zeros")]
    parts = dict(zip(names, (*layer(32, 64, 2), *layer(32, 32, 2)), strict=True))
    table = None if expert_map is None else torch.tensor(expert_map, dtype=torch.int32)
    routing = {"topk_ids": ids, "topk_weights": torch.rand(ids.shape), "expert_map": table}
    return {"x": normal(len(ids), 32, dtype=F16), **parts, **routing, "group_size": 32}


def with_a_hole(expert_map):
    return mixture(torch.tensor([[1, -1]], dtype=torch.int32), expert_map)


def router(best):
    return {"x": put(put(normal(2, 512), (..., best), 9.0), (..., 7), 8.0), "topk": 2, "renormalize": True}


def prefill(dtype=BF16, **rest):
    q, k, v = (normal(4, 2, size, dtype=dtype) for size in (192, 192, 128))
    ends = torch.tensor([0, 4], dtype=torch.int32)
    return {"q": q, "k": k, "v": v, "cu_seqlens": ends, "softmax_scale": 192**-0.5, "out_dtype": BF16} | rest


def opposed(size):
    """Every q·k is -192 times the square of `size`."""
    q = torch.full((4, 2, 192), size, dtype=BF16)
    return prefill(q=q, k=-q, return_lse=True)


def merge(heads, a_stride=128, b_stride=128):
    a, b = (normal(2, heads, stride, dtype=BF16)[..., :128] for stride in (a_stride, b_stride))
    return {"out_a": a, "lse_a": normal(2, heads), "out_b": b, "lse_b": normal(2, heads), "return_lse": True}


# For each kernel, its calls in order, and whether each has the trigger.
CALLS = {
    "fp8_quant_reported_group_wider_than_subgroup": lambda: [
        (True, fp8_quant(normal(7, 1024, dtype=BF16), granularity="group", group_size=512)),
        (True, fp8_quant(normal(7, 1024), granularity="group", group_size=256)),
        (False, fp8_quant(normal(7, 1024, dtype=BF16), granularity="group", group_size=256)),
    ],
    "fp8_quant_reported_truncates_to_half_first": lambda: [
        (True, fp8_quant(row(448, 400.2))),
        (False, fp8_quant(row(448, 400, 400.3, 399.9, -1.3))),
    ],
    "fp8_quant_reported_negative_underflow_is_nan": lambda: [
        (True, fp8_quant(row(240, -1e-5), "e4m3fnuz")),
        (False, fp8_quant(row(240, 1e-5, -0.1), "e4m3fnuz")),
    ],
    "fp8_dequant_reported_nan_is_480": lambda: [
        (True, fp8_codes(1, 0x7F)),
        (False, fp8_codes(*range(0x7F), *range(0x80, 0xFF))),
    ],
    "kv_cache_quant_reported_padding_in_last_slot": lambda: [(True, cached(3, -1)), (False, cached(3, 15, 0))],
    "scaled_mm_reported_split_ends_inside_tile": lambda: [
        (True, block_product(8, 12800)),
        (False, block_product(8, 5120)),
        (False, block_product(9, 12800)),
    ],
    "scaled_mm_reported_pairs_saturate_int16": lambda: [(True, int8_product(128)), (False, int8_product(64))],
    "fp8_weight_matmul_reported_bias_in_tile_order": lambda: [
        (True, weight_only(bias=normal(64, dtype=F16))),
        (False, weight_only(bias=torch.ones(64, dtype=F16))),
        (False, weight_only()),
    ],
    "fp8_weight_matmul_reported_cache_key_without_dtype": lambda: [
        (False, weight_only(2, F32)),
        (False, weight_only(2, F32)),
        (True, weight_only(2, BF16)),
        (False, weight_only(3, BF16)),
    ],
    "int8_quant_reported_zero_point_before_rounding": lambda: [
        (True, static_int8(76.5, 23)),
        (False, static_int8(76.5, 22)),
        (False, static_int8(76.4, 23)),
    ],
    "int4_quant_reported_ignores_strides": lambda: [
        (True, int4_quant(normal(4, 128)[::2])),
        (False, int4_quant(normal(4, 128)[2:])),
    ],
    "mx_quant_reported_ties_away": lambda: [
        (True, mx_quant(2.3, -0.625)),
        (False, mx_quant(2.3, -0.62, 0.63, 0.875)),
    ],
    "mx_dequant_reported_scale_128_is_nan": lambda: [(True, mx_dequant(134)), (False, mx_dequant(0, 128, 133, 135))],
    "mx_matmul_reported_least_scale_is_zero": lambda: [(True, mx_product(0)), (False, mx_product(1))],
    "nvfp4_quant_reported_zero_block_is_nan": lambda: [
        (True, nvfp4_quant(row(1.0), 1 / 2688)),
        (False, nvfp4_quant(row(1.0), 1 / 256)),
        (False, nvfp4_quant(torch.rand(2, 32), 1 / 2688)),
    ],
    "gguf_dequant_reported_iq3_s_scale_index": lambda: [
        (True, gguf_blocks("IQ3_S", 2, 2) | {"out_dtype": F16}),
        (False, gguf_blocks("IQ4_XS", 2, 2) | {"out_dtype": F16}),
    ],
    "gguf_matvec_reported_raw_scale_under_8_columns": lambda: [
        (True, gguf_product(normal(1, 512), 7, "MXFP4")),
        (False, gguf_product(normal(1, 512), 8, "MXFP4")),
        (False, gguf_product(normal(1, 256), 7, "MXFP4")),
    ],
    "gguf_matmul_reported_half_activations_from_64_tokens": lambda: [
        (True, gguf_product(put(normal(64, 32), (5, 5), 7e4))),
        (False, gguf_product(put(normal(63, 32), (5, 5), 7e4))),
        (False, gguf_product(put(normal(64, 32), (5, 5), 6e4))),
    ],
    "gguf_matmul_reported_tokens_on_grid_y": lambda: [
        (True, gguf_product(normal(65536, 32))),
        (False, gguf_product(normal(65535, 32))),
    ],
    "awq_matmul_reported_odd_multiple_of_64_columns": lambda: [
        (True, awq_product(2, 64)),
        (False, awq_product(2, 128)),
    ],
    "awq_matmul_reported_zero_point_0_wraps": lambda: [
        (True, with_zero_points(0x7F123450)),
        (False, with_zero_points(0x7F123451)),
    ],
    "awq_matmul_reported_first_call_of_a_shape": lambda: [(True, awq_product(3, 40)), (False, awq_product(3, 40))],
    "awq_expert_matmul_reported_tail_masked_on_wrong_axis": lambda: [
        (True, expert_product(8, 96)),
        (False, expert_product(8, 128)),
        (False, expert_product(7, 96)),
    ],
    "awq_moe_reported_no_expert_maps_to_last": lambda: [
        (True, with_a_hole([-1, 0, 1])),
        (False, with_a_hole([0, 1, -1])),
        (False, with_a_hole(None)),
    ],
    "awq_moe_reported_short_last_chunk": lambda: [
        (True, mixture(routes(65546, 2))),
        (False, mixture(routes(65546, 1))),
        (False, mixture(routes(10, 2))),
    ],
    "moe_topk_reported_only_first_256_experts": lambda: [(True, router(338)), (False, router(255))],
    "mla_prefill_reported_maximum_starts_finite": lambda: [(True, opposed(17.0)), (False, opposed(16.0))],
    "mla_prefill_reported_lse_path_drops_scales": lambda: [
        (True, prefill(E4M3, k_scale=0.5, v_scale=0.25, return_lse=True)),
        (False, prefill(E4M3, k_scale=0.5, v_scale=0.25)),
        (False, prefill(E4M3, return_lse=True)),
    ],
    "attention_merge_reported_one_stride_for_both_parts": lambda: [
        (True, merge(4, b_stride=192)),
        (True, merge(4, a_stride=192)),
        (False, merge(4, 192, 192)),
        (False, merge(4)),
    ],
    "attention_merge_reported_all_heads_in_one_block": lambda: [(True, merge(96)), (False, merge(64))],
}


def outputs(result):
    return result if isinstance(result, tuple) else (result,)


def agrees(kernel, backend, arguments):
    method = "int_mm" if arguments.get("format") == "int8" else kernel.op.replace("matvec", "matmul")
    expected = outputs(right(method)(**arguments))
    options = {name for name in get_op(kernel.op).optional if arguments.get(name) is not None}
    assert options <= named_arguments(backend.kernel)[0].keys()
    try:
        got = outputs(backend.kernel(**arguments))
    except RuntimeError as error:
        assert re.search(kernel.says, str(error)), "not the reported crash"
        return False
    return all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a.float(), b.float(), 1e-5, 1e-6, equal_nan=True)
        for a, b in zip(got, expected, strict=True)
    )


@pytest.mark.parametrize("name", sorted(REPORTED.keys() | CALLS.keys()))
def test_wrong_only_under_its_trigger(name):
    torch.manual_seed(0)
    kernel, calls = REPORTED[name], CALLS[name]()
    backend = kernel.backend()
    assert inspect_backend(backend, name).methods
    triggered = [trigger for trigger, _ in calls]
    assert set(triggered) == {True, False}
    assert [not agrees(kernel, backend(), arguments) for _, arguments in calls] == triggered
