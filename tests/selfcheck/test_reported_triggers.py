"""The models of reported bugs that are filed by kind of trigger: wrong under it, and right without it."""

import pytest
import torch
from selfcheck.test_reported import (
    E4M3,
    agrees,
    awq_product,
    block_product,
    fp8_quant,
    gguf_blocks,
    layer,
    merge,
    mixture,
    mx_dequant,
    mx_quant,
    normal,
    nvfp4_quant,
    octets,
    prefill,
    routes,
    row,
    scales,
    static_int8,
    weight_only,
)

from conformance.executors.inspection import inspect_backend
from conformance.selfcheck.catalogue import all_kernels
from conformance.selfcheck.kernels.steps import BF16, F16, F32, put

PUBLIC = {name: kernel for name, kernel in all_kernels().items() if "_public_" in name}


def block_codes(m, k):
    parts = {"q": normal(m, k, dtype=E4M3), "scale": scales(-(-m // 128), -(-k // 128)), "group_size": 128}
    return parts | {"format": "e4m3fn", "granularity": "block", "out_dtype": F32}


def codes_at(offset):
    q = normal(64 + offset, dtype=E4M3)[offset:].view(2, 32)
    return {"q": q, "scale": scales(1, 1), "format": "e4m3fn", "granularity": "tensor", "out_dtype": F16}


def one_head(size, *slots):
    k, v = (normal(len(slots), 1, size, dtype=BF16) for _ in "kv")
    parts = {"k": k, "v": v, "k_scale": scales(1), "v_scale": scales(1), "slot_mapping": torch.tensor(slots)}
    return parts | {"slots": 16, "format": "e4m3fn", "granularity": "tensor"}


def ragged_product(k):
    return block_product(4, k) | {"a_scale": scales(4, -(-k // 128)), "b_scale": scales(1, -(-k // 128))}


def with_weight_code(code):
    weight = put(torch.zeros(64, 128, dtype=torch.uint8), (3, 5), code).view(E4M3)
    return weight_only() | {"weight": weight, "scale": torch.ones(1, 1), "granularity": "block"}


def rewritten_weights():
    """Lazy, so that the weights change between calls."""
    first = weight_only()
    yield False, first
    yield False, first
    first["weight"].copy_(normal(64, 128))
    yield True, first
    yield False, weight_only()


def dynamic_int8(*values):
    return {"x": row(*values), "scheme": "symmetric", "granularity": "token"}


def int4_groups(size):
    return {"x": normal(2, 4096), "format": "int4", "group_size": size}


def mxfp4_codes(*bytes_):
    packed = torch.tensor([bytes_ * 16], dtype=torch.uint8)[:, :16]
    return mx_dequant(127) | {"packed": packed, "out_dtype": BF16}


def mxfp4_product(m, k):
    parts = {"a": octets(m, k // 2), "b": octets(4, k // 2), "a_format": "mxfp4", "b_format": "mxfp4"}
    return parts | {"a_scale": octets(m, k // 32) % 4 + 124, "b_scale": octets(4, k // 32) % 4 + 124, "out_dtype": BF16}


def q4_k(n, count, codes=None):
    blocks = put(gguf_blocks("Q4_K", n, count)["blocks"].view(n, count, 144), (..., slice(2, 4)), 0)
    blocks = blocks if codes is None else put(blocks, (..., slice(16, None)), codes)
    return {"blocks": blocks.flatten(1), "qtype": "Q4_K"}


def gguf_row(qtype, k):
    return {"x": normal(1, k), **gguf_blocks(qtype, 3, k // 32)}


def grouped(group_size, k):
    count = 1 if group_size == -1 else k // group_size
    parts = awq_product(2, 32, k)
    return parts | {"scales": parts["scales"][:count], "zeros": parts["zeros"][:count], "group_size": group_size}


def routed(*ids):
    return awq_product(1, 64, experts=[3]) | {"topk_ids": torch.tensor([ids], dtype=torch.int32)}


def wide_mixture(m, experts):
    names = [f"{weight}{part}" for weight in ("w13", "w2") for part in ("", "_scales", "_zeros")]
    weights = dict(zip(names, (*layer(32, 64, experts), *layer(32, 32, experts)), strict=True))
    return mixture(routes(m, 8) + 2 * (torch.arange(8, dtype=torch.int32) // 2)) | weights


def two_sequences(first_keys, second_keys):
    keys = first_keys + second_keys
    ends, key_ends = (torch.tensor(x, dtype=torch.int32) for x in ([0, 1, 4], [0, first_keys, keys]))
    k, v = (normal(keys, 2, size, dtype=BF16) for size in (192, 128))
    return prefill(k=k, v=v, cu_seqlens=ends, cu_seqlens_k=key_ends)


def with_empty(*names):
    parts = merge(2)
    return parts | {name: put(parts[name], (0, 1), -torch.inf) for name in names}


def heads_of(size, heads):
    return merge(heads) | {name: normal(2, heads, size, dtype=BF16) for name in ("out_a", "out_b")}


# For each kernel, its calls in order, and whether each has the trigger.
CALLS = {
    "fp8_quant_public_signed_amax_in_scalar_path": lambda: [
        (True, fp8_quant(row(1, -3, length=31).to(BF16))),
        (False, fp8_quant(row(-1, 3, length=31).to(BF16))),
        (False, fp8_quant(row(1, -3, length=40).to(BF16))),
    ],
    "fp8_quant_public_output_with_inputs_strides": lambda: [
        (True, fp8_quant(normal(32, 4).T)),
        (False, fp8_quant(normal(5, 32)[1:])),
    ],
    "fp8_dequant_public_block_size_from_shapes": lambda: [
        (True, block_codes(1000, 16)),
        (True, block_codes(4, 200)),
        (False, block_codes(256, 100)),
        (False, block_codes(0, 128)),
    ],
    "fp8_dequant_public_codes_off_a_word_boundary": lambda: [
        (True, codes_at(1)),
        (False, codes_at(0)),
        (False, codes_at(4)),
    ],
    "kv_cache_quant_public_misaligned_cache_row": lambda: [
        (True, one_head(46, 1)),
        (False, one_head(46, 4, 5, -1)),
        (False, one_head(48, 1, 7)),
    ],
    "scaled_mm_public_last_block_unscaled": lambda: [
        (True, ragged_product(192)),
        (False, ragged_product(256)),
        (False, ragged_product(200)),
    ],
    "scaled_mm_public_column_major_scales": lambda: [
        (True, block_product(4, 256) | {"a_scale": scales(2, 4).T}),
        (False, block_product(4, 256) | {"a_scale": scales(4, 3)[:, :2]}),
        (False, block_product(4, 256)),
    ],
    "fp8_weight_matmul_public_negative_zero_is_a_number": lambda: [
        (True, with_weight_code(0x80)),
        (False, with_weight_code(0x81)),
    ],
    "fp8_weight_matmul_public_weights_rewritten_in_place": rewritten_weights,
    "int8_quant_public_reflects_below_least_code": lambda: [
        (True, static_int8(-140.0, 5)),
        (False, static_int8(-133.0, 5)),
        (False, static_int8(500.0, 5)),
    ],
    "int8_quant_public_store_truncates": lambda: [
        (True, dynamic_int8(127, 3.7)),
        (False, dynamic_int8(127, 3.4, -9.2)),
    ],
    "int4_quant_public_eight_bits_for_groups_of_4096": lambda: [(True, int4_groups(4096)), (False, int4_groups(2048))],
    "mx_quant_public_exponent_of_amax_over_6": lambda: [
        (True, mx_quant(5.5, 1)),
        (True, mx_quant(7.5, 1)),
        (False, mx_quant(6.5, 1)),
    ],
    "mx_dequant_public_e2m1_without_subnormals": lambda: [
        *((True, mxfp4_codes(0x20 | code)) for code in (0, 1, 8, 9)),
        (False, mxfp4_codes(0x32, 0x54, 0x76, 0xBA, 0xDC, 0xFE)),
    ],
    "mx_matmul_public_scale_rows_not_padded": lambda: [
        (True, mxfp4_product(33, 320)),
        (False, mxfp4_product(32, 320)),
        (False, mxfp4_product(70, 256)),
    ],
    "nvfp4_quant_public_subnormal_scale_as_normal": lambda: [
        (True, nvfp4_quant(row(6 * 2.0**-9).to(BF16), 1.0)),
        (False, nvfp4_quant(row(6 * 2.0**-6, 0.02).to(BF16), 1.0)),
    ],
    "gguf_dequant_public_returns_after_first_block": lambda: [
        (True, q4_k(1, 2) | {"out_dtype": F32}),
        (False, q4_k(1, 1) | {"out_dtype": F32}),
    ],
    "gguf_matvec_public_odd_block_dropped": lambda: [
        (True, gguf_row("IQ4_NL", 96)),
        (True, gguf_row("MXFP4", 32)),
        (False, gguf_row("IQ4_NL", 64)),
    ],
    "gguf_matmul_public_row_sized_as_q8_k": lambda: [(True, gguf_row("Q8_0", 960)), (False, gguf_row("Q8_0", 512))],
    "gguf_matmul_public_sub_block_sum_in_int16": lambda: [
        (True, {"x": torch.ones(2, 512), **q4_k(3, 2, 0x99)}),
        (False, {"x": torch.ones(2, 512), **q4_k(3, 2, 0x88)}),
        (False, {"x": normal(2, 512), **q4_k(3, 2, 0xFF)}),
    ],
    "awq_matmul_public_split_k_grid_rounds_down": lambda: [
        (True, awq_product(1, 96, 1024)),
        (False, awq_product(1, 128, 1024)),
        (False, awq_product(1, 96, 992)),
        (False, awq_product(4, 96, 1024)),
    ],
    "awq_matmul_public_zeros_for_groups_of_512": lambda: [(True, grouped(512, 1024)), (False, grouped(256, 1024))],
    "awq_matmul_public_one_group_steps_backwards": lambda: [
        (True, grouped(-1, 128)),
        (False, grouped(-1, 64)),
        (False, grouped(128, 128)),
    ],
    "awq_expert_matmul_public_expert_named_twice": lambda: [
        (True, routed(1, 2, 1)),
        (False, routed(1, 2, 0)),
        (False, routed(-1, 2, -1)),
    ],
    "awq_moe_public_counters_exceed_shared_memory": lambda: [
        (True, wide_mixture(8192, 256)),
        (False, wide_mixture(8191, 256)),
        (False, wide_mixture(8192, 128)),
    ],
    "moe_topk_public_logits_unless_renormalized": lambda: [
        (True, {"x": normal(3, 8), "topk": 2, "renormalize": None}),
        (False, {"x": normal(3, 8), "topk": 2, "renormalize": True}),
    ],
    "mla_prefill_public_mask_aligned_top_left": lambda: [
        (True, two_sequences(1, 5)),
        (False, two_sequences(1, 3)),
        (False, prefill(cu_seqlens_k=None)),
    ],
    "mla_prefill_public_mask_before_softmax_scale": lambda: [
        (True, prefill(softmax_scale=0.0, cu_seqlens_k=None, return_lse=True)),
        (True, two_sequences(2, 5) | {"softmax_scale": -0.1, "return_lse": None}),
        (False, prefill(softmax_scale=1e-3)),
    ],
    "attention_merge_public_both_parts_empty": lambda: [
        (True, with_empty("lse_a", "lse_b")),
        (False, with_empty("lse_a")),
        (False, with_empty()),
    ],
    "attention_merge_public_head_spans_two_blocks": lambda: [
        (True, heads_of(96, 8)),
        (False, heads_of(96, 5)),
        (False, heads_of(128, 24)),
    ],
}


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() | CALLS.keys()))
def test_wrong_only_under_its_trigger(name):
    torch.manual_seed(0)
    kernel = PUBLIC[name]
    backend = kernel.backend()
    assert inspect_backend(backend, name).methods
    outcomes = [(trigger, not agrees(kernel, backend(), arguments)) for trigger, arguments in CALLS[name]()]
    triggered, wrong = zip(*outcomes, strict=True)
    assert set(triggered) == {True, False}
    assert wrong == triggered
