"""The ops of today's models, on inputs whose answers are worked out by hand."""

import math

import numpy as np
import pytest
import torch

import conformance
from conformance.formats import latent_rows, store
from conformance.formats.scale_layouts import laid_out, with_padding
from conformance.references.numpy import paging

FP8 = torch.float8_e4m3fn


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def holds_only(op, right, wrong, **arguments):
    conformance.assert_output(op, right, **arguments)
    with pytest.raises(AssertionError):
        conformance.assert_output(op, wrong, **arguments)


@pytest.mark.parametrize(
    ("format", "more", "values"),
    [
        ("uint4b8", {}, [-3.5, 3.5]),
        ("uint4", {"zero_point": ints([3])}, [-1, 6]),
        ("affine4", {"offset": torch.tensor([[10.0]])}, [10.5, 17.5]),
        ("nf4", {}, [0.5, -0.3480964]),
    ],
)
def test_a_byte_of_weights(format, more, values):
    layer = {"weight": torch.tensor([[0xF1]], dtype=torch.uint8), "scale": torch.tensor([[0.5]]), **more}
    right = torch.tensor([values], dtype=torch.float32)
    holds_only("weight_dequant", right, right.flip(1), format=format, out_dtype=torch.float32, **layer)


def test_swizzled_scales_lie_where_the_manual_says():
    scale = np.arange(130 * 6).reshape(130, 6).astype(np.uint8)
    stored = laid_out("swizzled", scale)
    for row, column in [(0, 0), (33, 2), (127, 5), (129, 4)]:
        tile, r = row // 128 * 2 + column // 4, row % 128
        assert stored.flat[512 * tile + 16 * (r % 32) + 4 * (r // 32) + column % 4] == scale[row, column]
    np.testing.assert_array_equal(with_padding("swizzled", stored)[:130, :6], scale)


def test_packed_scales_are_four_exponents_to_a_word():
    assert laid_out("packed", np.array([[1, 2, 0.5, 4]], np.float32)).view(np.uint32)[0, 0] == 0x817E807F


def test_gpt_oss_clamps_and_adds_one():
    x = torch.tensor([[100.0, -100.0, 0.0, 5.0]])  # the gate and up take turns
    given = {"x": x, "scale": torch.ones(1, 1), "format": "int8", "activation": "swiglu_oai", "limit": 7.0}
    right, unclamped = (torch.tensor([[code, 0]], dtype=torch.int8) for code in (-42, -128))
    holds_only("act_quant", (right, given["scale"]), (unclamped, given["scale"]), **given)


def test_a_mixture_quantizes_its_hidden_activations():
    """The gate is 64, where SiLU is linear, and up is 2.3: 147.2 / 10 takes the code 15."""
    one = torch.ones(1, 1, 1)
    given = {
        "x": torch.tensor([[1.0]]),
        "w13": torch.tensor([[[64], [0]]], dtype=torch.int8),
        "w13_bias": torch.tensor([[0, 2.3]]),
        "w2": one.to(torch.int8),
        "w2_bias": torch.tensor([[4.0]]),
        "topk_weights": torch.tensor([[0.5]]),
        "topk_ids": ints([0]),
        "w13_scale": one,
        "w2_scale": one,
        "x_scale": one[0],
        "hidden_scale": 10 * one[0],
    }
    holds_only("moe", torch.tensor([[77.0]]), torch.tensor([[75.6]]), format="int8", a_format="int8", **given)


def paged(**more):
    """Three keys with equal logits and the values 1, 2 and 6, on pages 2 and 0."""
    cache = torch.tensor([[6, math.nan], [math.nan] * 2, [1, 2]]).view(3, 2, 1, 1).to(FP8)
    caches = {"k_cache": cache, "v_cache": cache, "k_scale": torch.ones(1), "v_scale": torch.tensor([2.0])}
    batch = {"block_table": ints([2, 0]), "cu_seqlens": ints(0, 2), "seq_lens": ints(3), "softmax_scale": 1.0}
    return {"q": torch.zeros(2, 1, 1, dtype=torch.float16), "out_dtype": torch.float32, **caches, **batch, **more}


@pytest.mark.parametrize(
    ("more", "values"), [({}, [3, 6]), ({"window": 2}, [3, 8]), ({"sinks": torch.zeros(1)}, [2, 4.5])]
)
def test_two_draft_tokens_over_shuffled_pages(more, values):
    right = torch.tensor(values, dtype=torch.float32).view(2, 1, 1)
    holds_only("paged_attention", right, right.flip(0), **paged(**more))


def test_a_repeated_page_counts_as_often_as_it_is_seen():
    [(_, slots, counts)] = paging.through_table(np.array([[1, 1, 0]]), np.array([0, 1]), np.array([5]), 2, window=4)
    assert (slots.tolist(), counts.tolist()) == ([0, 2, 3], [[1, 1, 2]])


def test_sparse_decode_reads_the_named_rows_under_their_own_scales():
    codes, scales = store(np.ones((3, 512)), "e4m3fn"), np.outer([1, 100, 3], [1, 2, 4, 8]).astype(np.float32)
    cache = latent_rows.joined(codes, scales, store(np.zeros((3, 64)), "bfloat16")).reshape(1, 3, 656)
    batch = {"block_table": ints([0]), "cu_seqlens": ints(0, 1), "seq_lens": ints(3), "softmax_scale": 1.0}
    right = torch.tensor([2.0, 4, 8, 16]).repeat_interleave(128).view(1, 1, 512).bfloat16()
    q = torch.zeros(1, 1, 576, dtype=torch.bfloat16)
    holds_only("mla_decode", right, right.flip(2), q=q, cache=cache, indices=ints([2, -1, 0, -1]), **batch)


def test_the_indexer_rectifies_each_head_before_it_is_weighted():
    given = {
        "q": torch.tensor([[[1.0], [-1.0]]]).to(FP8),
        "k": torch.tensor([[2.0], [-3.0], [9.0]]).to(FP8),
        "k_scale": torch.tensor([1.0, 10, 1]),
        "weights": torch.tensor([[5.0, -7]]),
        "starts": ints(0),
        "ends": ints(2),
        "filled": True,
    }
    holds_only("indexer_logits", torch.tensor([[10, -210, -math.inf]]), torch.tensor([[10.0, -210, 45]]), **given)


def test_a_cache_writer_may_change_no_other_byte():
    before = torch.full((1, 2, 576), 3.0)
    right, spilled = before.clone(), before.clone()
    right[0, 1] = spilled[0, 1] = spilled[0, 0, -1] = 2
    tokens = {"latent": torch.ones(1, 512), "rope": torch.ones(1, 64), "slot_mapping": torch.tensor([1])}
    holds_only(
        "mla_cache_quant", right.to(FP8), spilled.to(FP8), cache=before.to(FP8), scale=torch.tensor([0.5]), **tokens
    )


def test_a_writer_that_returns_nothing_is_judged_by_its_cache():
    tokens = {"latent": torch.ones(1, 512), "rope": torch.ones(1, 64), "slot_mapping": torch.tensor([1])}
    given = {"cache": torch.zeros(1, 2, 576).to(FP8), "scale": torch.ones(1), **tokens}

    def write(cache, slot_mapping):
        cache[0, slot_mapping.item()] = 1

    conformance.check("mla_cache_quant", write, **given)
    with pytest.raises(AssertionError, match="cache"):
        conformance.check("mla_cache_quant", lambda cache: None, **given)
