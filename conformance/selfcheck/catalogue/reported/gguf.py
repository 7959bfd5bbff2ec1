"""Reported bugs of GGUF decoders and products."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.backends.torch.gguf_blocks import LAYOUTS, decode
from conformance.selfcheck.catalogue.kit import Numerics, Shelf, put, says, w
from conformance.selfcheck.catalogue.reported.base import BAD_LAUNCH, crashing, right
from conformance.selfcheck.kernels.gguf import Q8_1
from conformance.selfcheck.kernels.gguf_blocks import K_QUANTS

_dequant, _product = right("gguf_dequant"), right("gguf_matmul")


def one_byte_for_each_scale(blocks: Tensor) -> Tensor:
    """An IQ3_S block ends with four bytes of scales, so four more come from the next block."""
    rows = blocks.reshape(-1, LAYOUTS["IQ3_S"][0])
    read = torch.cat([rows[:, -4:], pad(rows[1:, :4], (0, 0, 0, 1))[: len(rows)]], 1)
    return put(rows, (..., slice(-4, None)), read[:, ::2] & 0x0F | read[:, 1::2] & 0xF0).reshape(blocks.shape)


def raw_scale_bytes(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    rows = blocks.reshape(-1, LAYOUTS[qtype][0])
    unscaled = decode(put(rows, (..., 0), 127), qtype)
    raw = (unscaled * rows[:, :1]).reshape(len(blocks), x.shape[1])
    in_main_loop = torch.arange(x.shape[1]) < (x.shape[1] - 1) // 256 * 256
    return (x.float() @ torch.where(in_main_loop, raw, decode(blocks, qtype)).T).to(x.dtype)


def overflowing_half(x: Tensor) -> Tensor:
    half = x.half()
    return torch.where(half.isinf(), half, x)


def _is_iq3_s(arguments: dict[str, Any]) -> bool:
    return arguments["qtype"] == "IQ3_S"


dequant = Shelf("gguf_dequant")
# https://github.com/ggml-org/llama.cpp/pull/15862
# Vulkan's IQ3_S shader takes scale i from byte i, though a byte holds two. Only a block's first 32 weights are right.
dequant.faulty(
    "reported_iq3_s_scale_index",
    "index",
    "only columns 32 to 255 mod 256$",
    w.only_if(_is_iq3_s, w.given(_dequant, blocks=one_byte_for_each_scale), _dequant),
    qtype=[qtype for qtype in LAYOUTS if qtype.startswith("IQ")],
    out_dtype=["float16"],
)

matvec = Shelf("gguf_matvec")
# https://github.com/ml-explore/mlx/issues/3762
# With fewer than 8 output columns, the main loop multiplies by the scale's byte and not by what it stands for. That
# loop takes 256 of K at a time and leaves the last step to another, so K must be over 256.
matvec.faulty(
    "reported_raw_scale_under_8_columns",
    "scale",
    "scale.*not decoded",
    w.only_if(w.shape_is("blocks", 0, lambda n: 0 < n < 8), raw_scale_bytes, _product),
    qtype=["MXFP4"],
)

matmul = Shelf("gguf_matmul", dtype=["float32"], numerics=Q8_1)
# https://github.com/ggml-org/llama.cpp/pull/27016
# From 64 tokens on, Volta's path casts the activations to float16 for cuBLAS. One beyond that range makes its row Inf
# or NaN.
# The float16 intermediates that it declares excuse that, so it counts as a miss. Without them it is caught.
matmul.faulty(
    "reported_half_activations_from_64_tokens",
    "narrow",
    says.OVERFLOW,
    w.only_if(w.tokens(lambda m: m >= 64), w.given(_product, x=overflowing_half), _product),
    numerics=Numerics(activation_block=32),
)
# https://github.com/EricLBuehler/candle-vllm/pull/256
# The quantizer of activations has its tokens on the grid's y axis, so more than 65535 cannot be launched.
matmul.faulty(
    "reported_tokens_on_grid_y",
    "index",
    BAD_LAUNCH,
    w.only_if(w.tokens(lambda m: m > 65535), crashing(BAD_LAUNCH), _product),
    qtype=["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", *K_QUANTS],
)

dequant.record(undiagnosed="reported_iq3_s_scale_index")
matvec.record(undiagnosed="reported_raw_scale_under_8_columns")
matmul.record(undiagnosed="reported_tokens_on_grid_y")
