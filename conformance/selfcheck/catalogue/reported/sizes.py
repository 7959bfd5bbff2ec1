"""Reported bugs that take certain lengths of the axes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.selfcheck.catalogue.declared import BFLOAT, UNPROMOTED
from conformance.selfcheck.catalogue.kit import Numerics, Shelf, put, s, says, w
from conformance.selfcheck.catalogue.reported.base import BAD_LAUNCH, SIXTEEN_BITS, crashing, right
from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Q8_1
from conformance.selfcheck.kernels.gguf_blocks import K_QUANTS

_MISALIGNED = "a vector is stored at a misaligned address"
_NO_WHOLE_BLOCKS = "the row is no multiple of Q8_K's block"
_cache, _scaled_mm, _product = right("kv_cache_quant"), right("scaled_mm"), right("gguf_matmul")
_awq_matmul, _moe, _merge = right("awq_matmul"), right("awq_moe"), right("attention_merge")


def with_derived_blocks(q: Tensor, scale: Tensor, out_dtype: torch.dtype, **_: Any) -> Tensor:
    rows, columns = (
        torch.arange(length) // max(-(-length // max(count, 1)), 1)
        for length, count in zip(q.shape, scale.shape, strict=True)
    )
    return (q.float() * scale[rows][:, columns]).to(out_dtype)


def stores_off_the_boundary(arguments: dict[str, Any]) -> bool:
    k, slots = arguments["k"], arguments["slot_mapping"]
    width, vector = k.shape[1] * k.shape[2], 16 // k.element_size()
    source = torch.arange(len(k)) * width
    has_a_vector = width - (-source % vector) >= vector
    return bool(((slots >= 0) & has_a_vector & ((slots * width - source) % vector != 0)).any())


def last_scales_not_applied(**arguments: Any) -> Tensor:
    y = _scaled_mm(**arguments | {"out_dtype": s.F32})
    columns = arguments["b_scale"][:, -1].repeat_interleave(128)[: y.shape[1]]
    return (y / arguments["a_scale"][:, -1:] / columns).to(arguments["out_dtype"])


def read_with_padded_stride(scale: Tensor) -> Tensor:
    """Each 32 rows' scales are read further on than they were written. What lies after the last stands for 1."""
    m, count = scale.shape
    drift = torch.arange(m)[:, None] // 32 * 32 * (-count % 8)
    offsets = torch.arange(m * count).view(m, count) + drift
    return pad(scale.flatten(), (0, 1), value=127)[offsets.clamp_max(m * count)]


def first_block_only(weights: Tensor) -> Tensor:
    return put(weights.flatten(), slice(256, None), 0).view(weights.shape)


def without_an_odd_block(x: Tensor) -> Tensor:
    return put(x, (..., slice(s.whole(x.shape[1], 64), None)), 0)


def is_ragged_q8_0(arguments: dict[str, Any]) -> bool:
    return arguments["qtype"] == "Q8_0" and arguments["x"].shape[1] % 256 != 0


def splits_k(arguments: dict[str, Any]) -> bool:
    m, k = arguments["x"].shape
    return m < 4 and k >= 1024


def whole_tiles_of_columns(y: Tensor) -> Tensor:
    return put(y, (..., slice(s.whole(y.shape[1], 64), None)), 0)


def counters_fit_neither_way(arguments: dict[str, Any]) -> bool:
    return 241 <= len(arguments["w13"]) <= 339 and arguments["topk_ids"].numel() > 65535


def heads_split_between_blocks(out: Tensor) -> Tensor:
    """Shared memory that was never written reads as NaN."""
    tokens, heads, size = out.shape
    block = 128 * 16 // out.element_size()
    room = block - torch.arange(tokens * heads).view(tokens, heads, 1) * size % block
    return out.masked_fill(torch.arange(size) >= room, torch.nan)


quant = Shelf("fp8_quant")
# https://github.com/ModelTC/LightLLM/pull/943
# The scalar kernel, which runs where K is no multiple of 8, takes a row's maximum without the absolute value. It shows
# in a row whose greatest magnitude is negative.
quant.faulty(
    "public_signed_amax_in_scalar_path",
    "scale",
    says.SIGNED_AMAX,
    w.only_if(w.shape_is("x", 1, lambda k: k % 8 != 0), Fp8Quant(magnitude=s.same), right("fp8_quant")),
    without=["scale", "scale_ub", "pad_rows_to"],
    on="e4m3fn token",
    dtype=["bfloat16"],
)

dequant = Shelf("fp8_dequant")
# https://github.com/NVIDIA/TensorRT-Model-Connect/pull/1115
# Found in review. A block's side is taken to be the axis over its number of scales, rounded up. With a partial block
# after a whole one that is too short: 1000 rows are cut every 125, not every 128.
dequant.faulty(
    "public_block_size_from_shapes",
    "tails",
    f"block size|scale of (another|a neighbouring|the next) block|{says.SCALE_INDEX}",
    with_derived_blocks,
    on="e4m3fn block",
)

cache = Shelf("kv_cache_quant")
# https://github.com/vllm-project/vllm/pull/45466
# The vector loop aligns its loads and assumes that its stores are then aligned too. It takes a token's row that is no
# whole number of vectors, as with a head of 46, and a slot whose offset within a vector differs from the token's. The
# reported cache is bfloat16.
cache.faulty(
    "public_misaligned_cache_row",
    "tails",
    _MISALIGNED,
    w.only_if(stores_off_the_boundary, crashing(_MISALIGNED), _cache),
    format=["e4m3fn", "e5m2"],
)

scaled = Shelf("scaled_mm")
# https://github.com/pytorch/FBGEMM/issues/6159
# If K is a multiple of the tile but not of the scales' block, the last step applies no scales, and the result is off by
# the last block's. The tile is autotuned; this takes one of 64.
scaled.faulty(
    "public_last_block_unscaled",
    "tails",
    "last (partial )?block.*scale|scale.*last (partial )?block",
    w.only_if(w.shape_is("a", 1, lambda k: k % 128 == 64), last_scales_not_applied, _scaled_mm),
    without=["a_zero", "bias"],
    on="e4m3fn block",
    out_dtype=["bfloat16"],
    numerics=UNPROMOTED,
)

mx = Shelf("mx_matmul")
# https://github.com/ROCm/aiter/pull/2900
# The activations' scales are laid out with K / 32 to a row, and read with that rounded up to 8. Where K is no multiple
# of 256, the tokens from 32 on get the wrong scales.
mx.faulty(
    "public_scale_rows_not_padded",
    "packing",
    "only rows from 32 on|only rows 32 to",
    w.given(right("mx_matmul"), a_scale=read_with_padded_stride),
    a_format=["mxfp4"],
    b_format=["mxfp4"],
    out_dtype=SIXTEEN_BITS,
)

decoder = Shelf("gguf_dequant")
# https://github.com/1bit-MONSTER/1bit-MONSTER/pull/488
# The loop over blocks returns after the first, so all but a tensor's first 256 weights stay zero.
decoder.faulty(
    "public_returns_after_first_block",
    "index",
    f"{says.UNWRITTEN}|only (rows from 1|columns from 256) on|only the first block",
    w.then(right("gguf_dequant"), first_block_only),
    qtype=["Q4_K", "Q6_K"],
    out_dtype=["float32"],
)

matvec = Shelf("gguf_matvec", dtype=["float32"], numerics=Q8_1)
# https://github.com/ggml-org/llama.cpp/issues/29131
# The RISC-V dot products take two blocks at a time and have no tail, so they lose the last of an odd number.
matvec.faulty(
    "public_odd_block_dropped",
    "tails",
    "(drops|leaves out) the last|leaves the last 32 of K out",
    w.given(_product, x=without_an_odd_block),
    qtype=["IQ4_NL", "MXFP4"],
)

matmul = Shelf("gguf_matmul", dtype=["float32"], numerics=Q8_1)
# https://github.com/mozilla-ai/llamafile/pull/935
# The activations' row is sized as Q8_K before the weights' type is looked at, which breaks Q8_0 where K is no multiple
# of 256. That it breaks by an assertion is from memory.
matmul.faulty(
    "public_row_sized_as_q8_k",
    "tails",
    _NO_WHOLE_BLOCKS,
    w.only_if(is_ragged_q8_0, crashing(_NO_WHOLE_BLOCKS), _product),
    qtype=["Q8_0", *K_QUANTS],
)

awq = Shelf("awq_matmul")
# https://github.com/ml-explore/mlx/issues/4250
# For few tokens and a K of 1024 or more, the split-K grid rounds N / 64 down, so the columns of a partial tile are not
# computed. The report has one token and MLX's affine format. The limit of 3 tokens is from memory.
awq.faulty(
    "public_split_k_grid_rounds_down",
    "tails",
    f"{says.UNWRITTEN}|{says.LAST_BLOCK}",
    w.only_if(splits_k, w.then(_awq_matmul, whole_tiles_of_columns), _awq_matmul),
    group_size=[32, 64, 128],
    where="n % 32 == 0",
    numerics=Numerics(intermediates="bfloat16", split_k=32),
)

moe = Shelf("awq_moe")
# https://github.com/vllm-project/vllm/pull/12239
# Tokens are sorted with counters in shared memory. If those fit only as uint16, and there are over 65535 (token,
# expert) pairs, the int32 kernel is launched and fails, as for 256 experts. The range of 241 to 339 experts is for an
# H100, by sizes taken from memory.
moe.faulty(
    "public_counters_exceed_shared_memory",
    "index",
    BAD_LAUNCH,
    w.only_if(counters_fit_neither_way, crashing(BAD_LAUNCH), _moe),
    without=["expert_map"],
    numerics=BFLOAT,
)

merge = Shelf("attention_merge")
# https://github.com/vllm-project/vllm/pull/40924
# Found in review. A head's first thread puts both log-sum-exps into shared memory. A thread takes 16 bytes and a block
# has 128 threads, so a head of a size such as 96 can run on into a block where nothing has loaded them.
merge.faulty(
    "public_head_spans_two_blocks",
    "memory",
    says.STALE,
    w.then(_merge, heads_split_between_blocks),
    where="head_size % 8 == 0",
)

cache.record(undiagnosed="public_misaligned_cache_row")
scaled.record(undiagnosed="public_last_block_unscaled", misdiagnosed="public_last_block_unscaled")
mx.record(undiagnosed="public_scale_rows_not_padded")
decoder.record(undiagnosed="public_returns_after_first_block")
matmul.record(undiagnosed="public_row_sized_as_q8_k")
awq.record(undiagnosed="public_split_k_grid_rounds_down")
moe.record(undiagnosed="public_counters_exceed_shared_memory")
merge.record(undiagnosed="public_head_spans_two_blocks", misdiagnosed="public_head_spans_two_blocks")
