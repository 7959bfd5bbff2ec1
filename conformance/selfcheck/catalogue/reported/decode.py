"""Reported bugs of attention in serving: over paged, latent and GGUF caches, and in prefill at other head sizes."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.backends.torch import AllTorchOps
from conformance.backends.torch.gguf_blocks import decode
from conformance.backends.torch.paged import _attention, _paged, latent_values, rows_at
from conformance.selfcheck.catalogue.kit import Numerics, Shelf, says, w
from conformance.selfcheck.catalogue.reported.base import SIXTEEN_BITS
from conformance.selfcheck.shelf import Run

_torch = AllTorchOps()
_STAGED = Numerics(intermediates="input", probabilities="input")
_IN_FP8 = Numerics(intermediates="bfloat16", probabilities="e4m3fn")
_ILLEGAL = "an illegal memory access was encountered"


def _on_kv_heads(run: Run, chosen: Tensor, caches: tuple[str, str], given: dict[str, Any]) -> Tensor:
    """Attention in which head h reads the KV head `chosen[h]`."""
    q, sinks = given["q"], given["sinks"]
    parts = []
    for kv_head in chosen.unique().tolist():
        own = chosen == kv_head
        narrowed = {name: given[name].narrow(-2, kv_head, 1) for name in caches}
        parts.append(run(**dict(given, q=q[:, own], sinks=None if sinks is None else sinks[own], **narrowed)))
    return torch.cat(parts, 1)


def _with_nan(rows: Tensor, result: Any) -> Any:
    (result[0] if isinstance(result, tuple) else result)[rows] = torch.nan
    return result


def peak_without_k_scale(**given: Any) -> Any:
    if given["sinks"] is None or len(given["q"]) <= len(given["seq_lens"]):
        return _torch.paged_attention(**given)
    plain = dict[str, Any](given, sinks=None, return_lse=True, out_dtype=torch.float32)
    out, lse = _torch.paged_attention(**plain)
    # The log-sum-exp of sharpened logits is their greatest.
    peak = _torch.paged_attention(**dict[str, Any](plain, softmax_scale=given["softmax_scale"] * 2**16))[1] / 2**16
    lse = lse + (peak / given["k_scale"] - peak)
    out = (out * (lse - given["sinks"]).sigmoid()[..., None]).to(given["out_dtype"])
    return (out, lse.logaddexp(given["sinks"])) if given["return_lse"] else out


def blocks_of_sixteen_heads(**given: Any) -> Tensor:
    heads = given["q"].shape[1]
    group = heads // given["k_cache"].shape[2]
    if group <= 16:
        return _torch.paged_attention(**given)
    chosen = torch.arange(heads) // 16 // -(-group // 16)
    return _on_kv_heads(_torch.paged_attention, chosen, ("k_cache", "v_cache"), given)


def whole_tiles_of_a_page(given: dict[str, Any]) -> dict[str, Any]:
    """The table reads as page 0 past its end."""
    table, size = given["block_table"], given["k_cache"].shape[1]
    caches = {name: given[name][:, : size - size % min(size, 128)] for name in ("k_cache", "v_cache")}
    return dict(caches, block_table=pad(table, (0, table.shape[1])))


def scales_lost_for_fp8_queries(given: dict[str, Any]) -> dict[str, Any]:
    return dict.fromkeys(("k_scale", "v_scale"), torch.ones(1)) if given["q"].itemsize == 1 else {}


def leading_tiles_unmasked(**given: Any) -> Tensor:
    q, window, (size, kv_heads) = given["q"], given["window"], given["k_cache"].shape[1:3]
    if not window or len(q) <= len(given["seq_lens"]):
        return _torch.paged_attention(**given)
    out, step = q.new_zeros(q.shape, dtype=given["out_dtype"]), max(128 * kv_heads // q.shape[1], 1)
    bounds = pairwise(given["cu_seqlens"].tolist())
    for pages, (start, stop), length in zip(
        given["block_table"].long(), bounds, given["seq_lens"].tolist(), strict=True
    ):
        for rows in (slice(first, min(first + step, stop)) for first in range(start, stop, step)):
            low, high = rows.start - stop + length, rows.stop - stop + length
            own, keys = torch.arange(low, high)[:, None], torch.arange(max(low + 1 - window, 0) // 64 * 64, high)
            seen = (keys < (low + 1) // 64 * 64) | (keys <= own) & (keys > own - window)
            at = pages[keys // size], keys % size
            k, v = (rows_at(given[f"{name}_cache"], *at).float() * given[f"{name}_scale"] for name in "kv")
            scaled = q[rows].float() * given["softmax_scale"]
            out[rows] = _attention(scaled, k, v, torch.where(seen, 0.0, -torch.inf), given)[0]
    return out


def offsets_in_uint32(given: dict[str, Any]) -> dict[str, Any]:
    """A read that lands inside a page is moved to that page's start."""
    stride = given["cache"].stride(0)
    return {"block_table": (given["block_table"].long() * stride % 2**32 // stride).int()}


def leading_chunk_poisons(**given: Any) -> Any:
    result, indices = _torch.mla_decode(**given), given["indices"]
    return result if indices is None else _with_nan((indices[:, :16] < 0).all(1), result)


def scales_as_exponents(q: Tensor, cache: Tensor, **options: Any) -> Any:
    def gather(*at: Tensor) -> tuple[Tensor, Tensor]:
        rows = rows_at(cache, *at)
        if options["indices"] is not None:
            rows[:, 512:528] = (rows[:, 512:528].contiguous().view(torch.int32) & 0x7F800000).view(rows.dtype)
        values = latent_values(rows, None)[:, None]
        return values, values[..., :512]

    return _paged(q, gather, cache.shape[1], 512, options)


def each_query_last(given: dict[str, Any]) -> dict[str, Any]:
    if given["q"].shape[1] != 128:
        return {}
    owner = torch.repeat_interleave(given["cu_seqlens"].diff().long())
    ends = torch.arange(len(owner) + 1, dtype=torch.int32)
    return {"cu_seqlens": ends, "seq_lens": given["seq_lens"][owner], "block_table": given["block_table"][owner]}


def weighted_sum_in_half(**given: Any) -> Tensor:
    out, q, cap = _torch.gguf_attention(**given), given["q"], given["soft_cap"]
    if len(q) <= 2 or float(out.abs().amax()) * len(given["k"]) < 65504:
        return out
    k = decode(given["k"].flatten(0, 1), given["k_qtype"]).unflatten(0, given["k"].shape[:2])
    for row, query, mask in zip(out, q.float() * given["softmax_scale"], given["mask"], strict=True):
        logits = torch.einsum("hgd,khd->hgk", query.unflatten(0, (k.shape[1], -1)), k).flatten(0, 1)
        logits = (cap * (logits / cap).tanh() if cap else logits) + mask
        total = (row * (logits - logits.amax(1, keepdim=True)).exp().sum(1, keepdim=True)).half()
        row.copy_(torch.where(total.isinf(), total, row))
    return out


def heads_padded_across_groups(**given: Any) -> Tensor:
    (m, heads, _), (keys, kv_heads, _) = given["q"].shape, given["k"].shape
    if m <= 2 or keys % 256:
        return _torch.gguf_attention(**given)
    group = heads // kv_heads
    block = min(1 << (group - 1).bit_length(), 8)
    return _on_kv_heads(_torch.gguf_attention, torch.arange(heads) // block * block // group, ("k", "v"), given)


def whole_fragments_of_a_head(**given: Any) -> Any:
    size = given["q"].shape[2]
    if size % 64 and size % 16 == 0:
        raise RuntimeError(_ILLEGAL)
    kept = size // 16 * 16
    result: Any = _torch.mla_prefill(**dict(given, q=given["q"][..., :kept], k=given["k"][..., :kept]))
    tail = (result[0] if given["return_lse"] else result)[..., kept:]
    tail.copy_(torch.empty_like(tail))
    return result


def nan_without_keys(**given: Any) -> Any:
    result, ends = _torch.mla_prefill(**given), given["cu_seqlens_k"]
    if not given["non_causal"] or ends is None:
        return result
    return _with_nan((ends.diff() == 0).repeat_interleave(given["cu_seqlens"].diff()), result)


paged = Shelf(
    "paged_attention",
    api=2,
    format=["e4m3fn"],
    granularity=["tensor"],
    dtype=SIXTEEN_BITS,
    out_dtype=SIXTEEN_BITS,
    numerics=_STAGED,
)
# https://github.com/ROCm/aiter/issues/3062, and https://github.com/ROCm/ATOM/issues/702 for FP8
# A page's number is cut to 16 bits, so from page 65536 on another page is read.
paged.faulty(
    "served_page_number_in_16_bits",
    "index",
    "16 bits|u?int16|6553[56]",
    w.given(_torch.paged_attention, block_table=lambda table: table & 0xFFFF),
    without=["q_scale", "sinks", "window", "soft_cap", "return_lse"],
    format=["e4m3fn", "e4m3fnuz"],
    granularity=["token"],
    page_size=[16],
    group=[8, 16],
    where="head_size == 128 and queries <= 4",
    numerics=Numerics(intermediates="input", operands="e4m3fn", probabilities="e4m3fn"),
)
# https://github.com/local-inference-lab/b12x/issues/119
# Found by reading. With several queries, the sink is weighed against a greatest logit that lacks `k_scale`.
paged.faulty(
    "served_sink_merged_without_k_scale",
    "factor",
    "sink",
    peak_without_k_scale,
    without=["q_scale", "soft_cap"],
    where="head_size % 64 == 0",
)
# https://github.com/vllm-project/vllm/pull/40792
# Found in review. Heads are taken in blocks of 16 that each read one KV head. In a group of over 16 that is no multiple
# of it, a block runs into the next group. The reported values have 4 bits.
paged.faulty(
    "served_head_block_spans_two_groups",
    "index",
    "(wrong|another|other) KV head|only (for|where) group",
    blocks_of_sixteen_heads,
    without=["q_scale", "sinks", "window", "soft_cap", "return_lse"],
    queries=[1],
    mixed=[False],
)
# https://github.com/tile-ai/TileOPs/pull/1787
# A page is taken to hold a whole number of tiles of 128 keys, so the last 64 keys of a page of 192 are skipped. The
# reported cache has 16 bits.
paged.faulty(
    "served_page_tail_skipped",
    "tails",
    "only (for|where) page_size|(end|tail|rest) of (a|each|every) page",
    w.rewired(_torch.paged_attention, whole_tiles_of_a_page),
    without=["q_scale", "sinks", "window", "return_lse"],
    queries=[1],
    mixed=[False],
    where="page_size >= 64",
)
# https://github.com/vllm-project/vllm/pull/42580
# Under FP8 queries the cache's codes are used as they are, and neither of its scales is applied.
paged.faulty(
    "served_fp8_queries_drop_cache_scales",
    "factor",
    "ignores ([kv]_scale|both scales)",
    w.rewired(_torch.paged_attention, scales_lost_for_fp8_queries),
    without=["return_lse"],
    dtype=[*SIXTEEN_BITS, "float8_e4m3fn"],
    numerics=_IN_FP8,
)
# https://github.com/ROCm/aiter/issues/5741
# In prefill, the tiles before a block's first query have no mask, so keys that have left the window are seen. Tiles of
# 64 keys and blocks of 128 rows are a guess.
paged.faulty(
    "served_window_unmasked_in_leading_tiles",
    "mask",
    "window",
    leading_tiles_unmasked,
    without=["q_scale", "return_lse"],
)
# https://github.com/lightseekorg/tokenspeed/pull/578
# Decode takes the number of keys to the left for the whole window, and sees 127 keys of 128.
paged.faulty(
    "served_window_one_key_short",
    "mask",
    "window.*(one|1) (key )?(too )?(short|few|less|small)|window.*off by one",
    w.given(_torch.paged_attention, window=lambda window: max(window - 1, 1)),
    without=["q_scale", "soft_cap", "return_lse"],
    queries=[1],
    mixed=[False],
)

latent = Shelf("mla_decode", api=2, dtype=["bfloat16"], out_dtype=["bfloat16"], numerics=_STAGED)
# https://github.com/flashinfer-ai/flashinfer/pull/3136
# A page's number times its stride wraps at 2^32 elements. The reported cache has 16 bits.
latent.faulty(
    "served_page_offset_in_uint32",
    "index",
    r"32 bits|32-bit|int32|2\^32|wrong only on far input",
    w.rewired(_torch.mla_decode, offsets_in_uint32),
    without=["q_scale", "indices"],
    format=["e4m3fn"],
    dtype=SIXTEEN_BITS,
    out_dtype=SIXTEEN_BITS,
)
# https://github.com/vllm-project/vllm/pull/48366
# The running maximum starts at -Inf. A query whose first 16 indices are all -1 gets NaN, whatever follows them.
latent.faulty(
    "served_leading_indices_all_masked",
    "sentinel",
    "(first|leading).*(-1|masked)|names? no",
    leading_chunk_poisons,
    without=["q_scale"],
    format=["deepseek"],
)
# https://github.com/deepseek-ai/FlashMLA/pull/184
# Sparse decode turns a row's float32 scales into E8M0, which is right only for powers of two. That it rounds down is
# from memory.
latent.faulty(
    "served_row_scales_read_as_e8m0",
    "scale",
    "powers? of two|E8M0",
    scales_as_exponents,
    without=["q_scale"],
    format=["deepseek"],
    page_size=[64],
    where="heads == 64 or heads == 128",
)
# https://github.com/ROCm/aiter/pull/3046
# For 128 heads there is only a kernel without a mask, so a draft token sees those after it.
latent.faulty(
    "served_no_mask_for_128_heads",
    "mask",
    "causal|later (keys|tokens)|future",
    w.rewired(_torch.mla_decode, each_query_last),
    without=["indices"],
    format=["e4m3fn"],
    dtype=["float8_e4m3fn"],
    where="heads % 16 == 0 and heads <= 128 and queries <= 4",
    numerics=_IN_FP8,
)

gguf = Shelf(
    "gguf_attention",
    api=2,
    dtype=["float32"],
    where="head_size == 64 or head_size == 128 or head_size == 256",
    numerics=Numerics(
        intermediates="float16",
        probabilities="float16",
        activation_block=32,
        accumulator_bits=11,
        accumulator_rounds=True,
    ),
)
# https://github.com/ggml-org/llama.cpp/pull/17746
# The weighted values are summed in float16 before the division, which overflows for many large values of one sign. The
# keys are not split here. That up to two queries go to another kernel is from memory.
gguf.faulty("served_weighted_sum_overflows_half", "narrow", says.OVERFLOW, weighted_sum_in_half)
# https://github.com/ggml-org/llama.cpp/pull/19115
# Heads are taken in blocks of a power of two, and a block reads the KV head of its first. It takes several KV heads and
# a group such as 3 or 12. That blocks end at 8, and need three queries and keys in multiples of 256, is from memory.
gguf.faulty(
    "served_padded_group_takes_next_heads",
    "index",
    "(wrong|another|other) KV head|only (for|where) group",
    heads_padded_across_groups,
)

prefill = Shelf("mla_prefill", api=2)
# https://github.com/flashinfer-ai/flashinfer/issues/4299
# No head size is refused. A multiple of 16 that is none of 64 faults, and any other, such as 72, is cut to a multiple
# of 16.
prefill.faulty(
    "served_head_size_unchecked",
    "tails",
    f"{_ILLEGAL}|only (for|where) (v_)?head_size|{says.UNWRITTEN}",
    whole_fragments_of_a_head,
    without=["q_scale", "k_scale", "v_scale"],
    dtype=SIXTEEN_BITS,
    out_dtype=SIXTEEN_BITS,
    where="head_size >= 64 and (head_size == v_head_size or head_size == 192 and v_head_size == 128)",
    numerics=Numerics(probabilities="input"),
)
# https://github.com/ROCm/aiter/pull/5364
# Only the causal kernel has a floor under its maximum. Otherwise a sequence with no keys gets NaN.
prefill.faulty(
    "served_nan_for_a_sequence_without_keys",
    "mask",
    "no keys|without keys|empty",
    nan_without_keys,
    dtype=["float8_e4m3fn"],
    out_dtype=["bfloat16"],
    where="(head_size == 128 or head_size == 192) and v_head_size == 128",
    numerics=Numerics(probabilities="e4m3fn"),
)
paged.record(
    undiagnosed="""served_sink_merged_without_k_scale served_head_block_spans_two_groups served_page_tail_skipped
        served_window_unmasked_in_leading_tiles served_page_number_in_16_bits""",
    misdiagnosed="served_sink_merged_without_k_scale",
)
latent.record(
    undiagnosed="served_leading_indices_all_masked served_row_scales_read_as_e8m0 served_no_mask_for_128_heads"
)
gguf.record(undiagnosed="served_weighted_sum_overflows_half served_padded_group_takes_next_heads")
prefill.record(undiagnosed="served_nan_for_a_sequence_without_keys")
