"""Reported bugs of a dense layer's kernels: weights in any format, NVFP4 products, and the quantizers before them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.backends.torch import AllTorchOps
from conformance.backends.torch.fp8 import encoded
from conformance.backends.torch.fused import gated, quantized
from conformance.backends.torch.scale_layouts import from_layout, to_layout
from conformance.backends.torch.weights import decoded
from conformance.selfcheck.catalogue.kit import Numerics, Shelf, says, w
from conformance.selfcheck.catalogue.reported.base import SIXTEEN_BITS
from conformance.selfcheck.kernels.fused import NormQuant

_torch = AllTorchOps()
_STAGED = Numerics(intermediates="input")


def _is_tiled(x: Tensor, n: int) -> bool:
    """Whether MLX leaves its kernels for vectors. The thresholds are from memory."""
    side = max(n, x.shape[1])
    return len(x) >= (18 if side <= 2048 else 12 if side <= 4096 else 10)


def _heads_of_next_rows(x: Tensor, count: int) -> Tensor:
    """The `count` elements after each row, with zeros after the last."""
    return pad(x.flatten()[x.shape[1] :], (0, count)).unfold(0, count, x.shape[1])[: len(x)]


def parts_read_whole_tiles(x: Tensor, weight: Tensor, scale: Tensor, format: str, global_scale: Tensor) -> Tensor:
    (m, k), values = x.shape, decoded(weight, scale, format, global_scale=global_scale)
    y, parts = x.float() @ values.T, 1
    if _is_tiled(x, len(weight)):
        most = max(512 // (-(-m // 32) * -(-len(weight) // 32)), 1)
        parts = max(count for count in range(1, most + 1) if k % (16 * count) == 0)
    if parts > 1 and k // parts % 32:
        a, b = (_heads_of_next_rows(side.reshape(-1, k // parts), 16) for side in (x.float(), values))
        y += a.reshape(m, -1) @ b.reshape(len(weight), -1).T
    return y.to(x.dtype)


def _within_short_bound(length: int) -> tuple[Tensor, Tensor]:
    """For each index: whether its tile of 32 stores it, and whether that tile is taken to be whole."""
    index = torch.arange(length)
    left = (length - index // 32 * 32).short()
    return index % 32 < left, left >= 32


def edges_in_int16(**arguments: Any) -> Tensor:
    x, y = arguments["x"], _torch.weight_matmul(**arguments)
    if x.shape[1] % 64 or not _is_tiled(x, y.shape[1]):
        return y
    (rows, whole_rows), (columns, _) = map(_within_short_bound, y.shape)
    stored = rows[:, None] & (whole_rows[:, None] | columns | (y.shape[1] % 64 == 0))
    return torch.where(stored, y, torch.empty_like(y))


def without_subnormals(scale: Tensor) -> Tensor:
    return torch.where(scale.float() < 2**-6, 0, scale.float()).to(scale.dtype)


def as_one_row(**arguments: Any) -> Tensor:
    flat = {name: part.reshape(1, -1) for name, part in arguments.items() if isinstance(part, Tensor)}
    return (
        _torch.weight_dequant(**dict(arguments, **flat)).view(len(arguments["weight"]), -1)
        if len(arguments["weight"])
        else _torch.weight_dequant(**arguments)
    )


def padding_mixed_in(**arguments: Any) -> Tensor:
    y, (m, half_k) = _torch.nvfp4_matmul(**arguments), arguments["a"].shape
    padding = from_layout(arguments["a_scale"], "swizzled", m + -m % 8, half_k // 8)[m:]
    y[m // 8 * 8 :] += padding.float().sum()
    return y


def half_multiplier(**arguments: Any) -> tuple[Tensor, Tensor]:
    x = arguments["x"]
    q, scale = _torch.fp8_quant(**dict[str, Any](arguments, scale_layout=None))
    scale = scale.clamp_min(2.0**-42)
    multiplier = (1 / scale).half().repeat_interleave(arguments["group_size"], 1)
    overflowed = encoded((x * multiplier).float().nan_to_num(torch.inf), arguments["format"])
    return torch.where(multiplier.isinf(), overflowed, q), to_layout(scale, arguments["scale_layout"])


def uneven_warps(x: Tensor, format: str, ue8m0: bool | None, scale_layout: str | None, **_: Any) -> tuple[Tensor, ...]:
    """Each warp starts at its eighth of a row, and does the number of groups over 8, rounded down."""
    hidden = gated(x.float(), "silu", None)
    (m, k), each = hidden.shape, hidden.shape[1] // 1024
    taken = (torch.arange(8)[:, None] * (k // 8) + torch.arange(128 * each)).flatten()
    codes, scales = quantized(hidden[:, taken], format, "group", 128, ue8m0=ue8m0)
    q, scale = torch.empty(m, k, dtype=torch.uint8), torch.empty(m, k // 128)
    q[:, taken], scale[:, : 8 * each] = codes.view(torch.uint8), scales
    return q.view(codes.dtype), to_layout(scale, scale_layout)


def _first_half(full: Tensor) -> Tensor:
    buffer, half = torch.empty_like(full), -(-full.shape[1] // 2)
    buffer[:, :half] = full[:, :half]
    return buffer


def half_of_each_row(**arguments: Any) -> tuple[Tensor, Tensor]:
    q, scale = _torch.act_quant(**dict[str, Any](arguments, scale_layout=None))
    return _first_half(q), to_layout(_first_half(scale), arguments["scale_layout"])


def whole_warps_of_squares(**arguments: Any) -> tuple[Tensor, Tensor]:
    x = arguments["x"]
    excess = -x.shape[1] % (256 if x.shape[1] <= 8192 else 512)

    def mean_square(h: Tensor) -> Tensor:
        stray = _heads_of_next_rows(h, excess).clone()
        stray[-1] = w.beyond(x, excess)
        return torch.cat([h, stray], 1).square().sum(1, keepdim=True) / h.shape[1]

    return (NormQuant(mean_square=mean_square) if excess and len(x) else _torch.rms_norm_quant)(**arguments)


matmul = Shelf("weight_matmul", api=2, numerics=_STAGED)
# https://github.com/ml-explore/mlx/pull/3854
# K is split into whole groups of 16, and each part is read in tiles of 32. Where a part is an odd number of groups, the
# group after it is added too. That there are enough parts for 512 blocks is from memory.
matmul.faulty(
    "filed_split_of_odd_groups",
    "tails",
    "(counts|adds|reads).*twice|reads (past|beyond)",
    parts_read_whole_tiles,
    format=["nvfp4"],
    numerics=Numerics(intermediates="input", split_k=256),
)
# https://github.com/ml-explore/mlx/pull/3631
# A tile's distance from the edge is cast to int16. With over 32767 columns, no multiple of 64, a partial tile of tokens
# leaves a band of them unwritten. Over 32767 tokens lose their first rows.
matmul.faulty(
    "filed_edge_distance_in_int16",
    "index",
    f"{says.UNWRITTEN}|int16|3276[78]",
    edges_in_int16,
    without=["bias"],
    format=[f"affine{bits}" for bits in (2, 3, 4, 5, 6, 8)],
    group_size=[32, 64, 128],
    dtype=SIXTEEN_BITS,
    where="k % group_size == 0",
)
# https://github.com/vllm-project/vllm/pull/34577
# Marlin widens a block's scale to bfloat16 as if it were 2^-6 or more. A smaller one comes out as next to nothing.
matmul.faulty(
    "filed_subnormal_scales_vanish_in_bfloat16",
    "scale",
    says.SUBNORMAL_SCALES,
    w.only_if(
        lambda given: given["x"].dtype == torch.bfloat16,
        w.given(_torch.weight_matmul, scale=without_subnormals),
        _torch.weight_matmul,
    ),
    format=["nvfp4"],
    dtype=SIXTEEN_BITS,
    where="n % 64 == 0 and k % 128 == 0",
)

dequant = Shelf("weight_dequant", api=2)
# https://github.com/microsoft/onnxruntime/issues/32663
# An element's group is its flat index over the group size. Where a row's last group is short, later rows take scales
# and zero points of earlier groups.
dequant.faulty(
    "filed_group_from_flat_index",
    "index",
    says.SCALE_INDEX,
    as_one_row,
    format=["uint4b8", "uint4", "uint8b128", "uint8"],
    group_size=[16, 32, 64, 128, 256],
    numerics=_STAGED,
)

nvfp4 = Shelf("nvfp4_matmul", api=2)
# https://github.com/flashinfer-ai/flashinfer/issues/2861
# Up to 32 tokens, the scales of padding rows get into real rows. The reported layout has tiles of 8 rows. Which rows
# suffer is a guess: those that share such a tile with padding.
nvfp4.faulty(
    "filed_padding_scales_in_real_rows",
    "tails",
    f"padding|{says.STALE}",
    w.only_if(w.shape_is("a", 0, lambda m: m <= 32), padding_mixed_in, _torch.nvfp4_matmul),
    without=["bias"],
    scale_layout=["swizzled"],
    out_dtype=SIXTEEN_BITS,
    where="n % 128 == 0 and k % 64 == 0",
)

quant = Shelf("fp8_quant", api=2)
# https://github.com/sgl-project/sglang/pull/33533
# Under `ue8m0`, float16 input is multiplied by the scale's reciprocal in float16. That is Inf for a group whose amax is
# 448 / 65536 or less. The floor of 1e-10 on amax is from memory. That NaN becomes 448 is from
# https://github.com/sgl-project/sglang/pull/32296.
quant.faulty(
    "filed_ue8m0_multiplier_overflows_half",
    "narrow",
    f"{says.OVERFLOW}|reciprocal",
    w.only_if(lambda given: given["ue8m0"] and given["x"].dtype == torch.float16, half_multiplier, _torch.fp8_quant),
    without=["scale", "scale_ub", "pad_rows_to"],
    format=["e4m3fn"],
    granularity=["group"],
    group_size=[16, 32, 64, 128],
    dtype=SIXTEEN_BITS,
    where="k % group_size == 0",
)

act = Shelf("act_quant", api=2, activation=["silu"], granularity=["group"], numerics=_STAGED)
# https://github.com/vllm-project/vllm/pull/28366
# From a K of 4096 on, eight warps share a row, which is wrong unless its groups divide among them, as 33 do not. What
# each warp then does is from memory.
act.faulty(
    "filed_groups_uneven_among_warps",
    "tails",
    f"{says.UNWRITTEN}|only (for|where) k.*1024",
    w.only_if(w.shape_is("x", 1, lambda both: both >= 8192 and both % 2048 != 0), uneven_warps, _torch.act_quant),
    without=["limit", "scale_ub"],
    format=["e4m3fn"],
    group_size=[128],
    scale_layout=[None, "column"],
    dtype=["bfloat16"],
    where="k % 128 == 0",
)
# https://github.com/vllm-project/vllm/pull/35210
# Under CUDA 12.8 a thread takes 8 elements, but there is only one for each block of 16. Half of each row is not done.
act.faulty(
    "filed_one_thread_for_two",
    "index",
    says.UNWRITTEN,
    half_of_each_row,
    without=["limit"],
    format=["nvfp4"],
    scale_layout=["swizzled"],
    dtype=SIXTEEN_BITS,
)

norm = Shelf("rms_norm_quant", api=2, format=["e4m3fn"], granularity=["group"], dtype=SIXTEEN_BITS, numerics=_STAGED)
# https://github.com/flashinfer-ai/flashinfer/pull/4480
# Found in review. Threads come in whole warps and have no bound, so at a K such as 1152 some go past the row's end.
# Their loads get into the sum of squares here. Their stores are left out.
norm.faulty(
    "filed_whole_warps_past_the_row",
    "tails",
    f"reads (past|beyond)|only (for|where) k.*256|{says.STALE}",
    whole_warps_of_squares,
    without=["ue8m0", "scale_ub", "scale_layout"],
    group_size=[128],
    where="k % 128 == 0 and k <= 16384",
)
# https://github.com/vllm-project/vllm/pull/51477
# A norm and a quantizer under `ue8m0` are fused into a kernel that has no such option, and leaves its scales unrounded.
norm.faulty(
    "filed_ue8m0_lost_in_fusion",
    "scale",
    "not.*powers? of two|(ignores|only (for|where|with)) ue8m0",
    w.given(_torch.rms_norm_quant, ue8m0=lambda _: None),
    group_size=[64, 128],
    scale_layout=[None, "column"],
    where="k % group_size == 0",
)
matmul.record(undiagnosed="filed_split_of_odd_groups filed_subnormal_scales_vanish_in_bfloat16")
nvfp4.record(undiagnosed="filed_padding_scales_in_real_rows", misdiagnosed="filed_padding_scales_in_real_rows")
dequant.record(undiagnosed="filed_group_from_flat_index")
quant.record(undiagnosed="filed_ue8m0_multiplier_overflows_half")
