"""The products of codes under scales: `scaled_mm`, `fp8_weight_matmul` and `mx_matmul`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT, HALF, HOPPER, UNPROMOTED
from conformance.selfcheck.catalogue.kit import (
    Binary,
    Block,
    Numerics,
    Shelf,
    Step,
    Store,
    persistent,
    put,
    s,
    says,
    sums,
    w,
)
from conformance.selfcheck.kernels.mx import MxDequant

BLOCK = 128


def by_row(scale: Tensor, rows: int) -> Tensor:
    return scale if len(scale) in (1, rows) else scale.repeat_interleave(BLOCK, 0)[:rows]


@dataclass(frozen=True)
class ScaledMm(Block):
    """Sums the codes of each block of K and scales the sum, or if `scale_first` scales the codes."""

    dot: sums.Dot = sums.plain
    scale_first: Step | None = None
    rows: Callable[[Tensor, int], Tensor] = by_row
    add_bias: Binary = torch.add
    store: Store = s.cast

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        out_dtype: torch.dtype,
        bias: Tensor | None,
        a_zero: Tensor | None,
        **_: object,
    ) -> Tensor:
        width = BLOCK if b_scale.shape[1] > 1 else a.shape[1]
        b_scale, total = self.rows(b_scale, len(b)), torch.zeros(len(a), len(b))
        for index, (left, right) in enumerate(zip(a.float().split(width, 1), b.float().split(width, 1), strict=True)):
            left_scale, right_scale = a_scale[:, index % a_scale.shape[1], None], b_scale[:, index, None]
            if self.scale_first:
                left = left if a_zero is None else left - a_zero
                total += self.dot(self.scale_first(left * left_scale), self.scale_first(right * right_scale))
            else:
                correction = 0 if a_zero is None else a_zero * right.sum(1)
                total += (self.dot(left, right) - correction) * left_scale * right_scale.T
        return self.store(total if bias is None else self.add_bias(total, bias.float()), out_dtype)


def in_int16(a: Tensor, b: Tensor) -> Tensor:
    """Pairs of products, saturated to 16 bits, as `maddubs` does after a shift by 128."""
    shifted, columns = (torch.nn.functional.pad(part, (0, a.shape[1] % 2)) for part in (a + 128, b))
    pairs = (shifted[:, None] * columns).unflatten(-1, (columns.shape[1] // 2, 2)).sum(-1).clamp(-32768, 32767)
    return pairs.sum(-1) - 128 * b.sum(1)


def keeps_column_scales(**arguments: Any) -> Tensor:
    out: Tensor = ScaledMm().rewired(lambda _: {"out_dtype": torch.float32, "bias": None})(**arguments)
    scales = arguments["b_scale"].T.expand_as(out)
    for (tile, _), (own, stale) in zip(
        persistent.successors(persistent.tiles_of(out)), persistent.successors(persistent.tiles_of(scales)), strict=True
    ):
        tile *= stale / own
    return (out if arguments["bias"] is None else out + arguments["bias"]).to(arguments["out_dtype"])


def rounds_blocks_down(scale: Tensor, rows: int) -> Tensor:
    """A partial last block of N takes the scale of the block before it."""
    return scale[(torch.arange(rows) // BLOCK).clamp(max=max(rows // BLOCK - 1, 0))]


scaled = Shelf("scaled_mm")
scaled.legal("plain", ScaledMm())
scaled.legal("scales_first", ScaledMm(scale_first=s.same, dot=sums.backwards))
scaled.legal("dequantizes_to_bfloat16", ScaledMm(scale_first=s.to_bf16), numerics=BFLOAT)
scaled.legal("hopper", ScaledMm(dot=sums.tensor_core(14, 128)), on="e4m3fn e5m2", numerics=HOPPER)
scaled.legal("fast_accumulation", ScaledMm(dot=sums.tensor_core(14)), on="e4m3fn", numerics=UNPROMOTED)
scaled.legal(
    "late_bias",
    ScaledMm(add_bias=lambda y, bias: y.half().float() + bias),
    out_dtype=["float16"],
    numerics=Numerics(bias_after_rounding=True),
)
scaled.faulty(
    "bias_after_rounding",
    "rounding",
    f"{says.TWICE_F16}|misapplies bias",
    ScaledMm(add_bias=lambda y, bias: y.half().float() + bias),
    legal_under=replace(HALF, bias_after_rounding=True),
)
scaled.faulty("truncates_output", "rounding", says.TRUNCATES, ScaledMm(store=s.cast_truncating), numerics=HOPPER)
scaled.faulty(
    "never_promotes",
    "narrow",
    says.ACCUMULATOR,
    ScaledMm(dot=sums.tensor_core(14)),
    on="e4m3fn",
    legal_under=UNPROMOTED,
    numerics=HOPPER,
)
scaled.faulty(
    "undeclared_truncation",
    "narrow",
    says.ACCUMULATOR,
    ScaledMm(dot=sums.tensor_core(14, 128)),
    on="e4m3fn",
    legal_under=HOPPER,
)
scaled.faulty("int16_pairs", "narrow", "saturates sums to int16|or saturates", ScaledMm(dot=in_int16), on="int8")
scaled.faulty(
    "first_channel_scale",
    "scale",
    "uses b_scale of the first row throughout",
    ScaledMm().given(b_scale=lambda scale: scale[:1]),
    numerics=HOPPER,
)
scaled.faulty("keeps_column_scales", "scale", says.LATE_ROWS, keeps_column_scales, on="int8 token")
scaled.faulty(
    "zero_point_added", "factor", "adds a_zero instead of subtracting it", ScaledMm().given(a_zero=torch.neg), on="int8"
)
scaled.faulty(
    "partial_block_scale",
    "tails",
    f"only the last (16|3) columns|{says.SCALE_INDEX}",
    ScaledMm(rows=rounds_blocks_down),
    on="block",
)
scaled.faulty(
    "first_round_only", "tails", says.UNWRITTEN, ScaledMm().then(persistent.first_round_only), on="e4m3fn token"
)
scaled.faulty("ignores_strides", "strides", says.STRIDES, ScaledMm().given(a=w.as_if_contiguous))
scaled.faulty(
    "keeps_sums", "memory", says.LATE_ROWS, ScaledMm().then(persistent.carrying(Tensor.add_)), on="e4m3fn token"
)
scaled.faulty(
    "stores_a_stale_row",
    "race",
    "only rows 0 mod 128$",
    ScaledMm().then(persistent.carrying(lambda tile, before: tile[:1].copy_(before[:1]))),
    on="int8 token",
)
scaled.record(undiagnosed="stores_a_stale_row")


@dataclass(frozen=True)
class WeightMatmul(Block):
    decode: Step = Tensor.float
    product: ScaledMm = field(default_factory=ScaledMm)

    def __call__(self, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, **_: object) -> Tensor:
        return self.product(x, self.decode(weight), torch.ones(1, 1), scale, x.dtype, bias, None)


weight_only = Shelf("fp8_weight_matmul")
weight_only.legal("plain", WeightMatmul())
weight_only.legal("half_weights", WeightMatmul(product=ScaledMm(scale_first=s.to_f16)), on="float16", numerics=HALF)
weight_only.legal(
    "bfloat16_atomics",
    WeightMatmul(product=ScaledMm(sums.atomics(4, s.to_bf16), s.to_bf16)),
    on="bfloat16",
    numerics=Numerics(intermediates="bfloat16", deterministic=False),
)
weight_only.faulty(
    "flushes_subnormal_codes",
    "codes",
    "flushes subnormal codes",
    WeightMatmul(lambda weight: s.flush(2.0**-6)(weight.float())),
    on="e4m3fn",
    numerics=HALF,
)
weight_only.faulty(
    "fnuz_as_fn", "fnuz", "^output is 2×", WeightMatmul(lambda weight: 2 * weight.float()), on="e4m3fnuz"
)
weight_only.faulty(
    "half_accumulator",
    "narrow",
    says.HALF_ACCUMULATOR,
    WeightMatmul(product=ScaledMm(sums.running(64, s.to_f16), s.same)),
    on="float16",
    numerics=HALF,
)
weight_only.faulty("drops_bias", "factor", "ignores the bias", WeightMatmul().given(bias=torch.zeros_like))
weight_only.faulty("drops_tail", "tails", "leaves the last 11 of K out", WeightMatmul().given(x=s.without_tail(16)))
weight_only.record(undiagnosed="flushes_subnormal_codes", misdiagnosed="half_accumulator")


@dataclass(frozen=True)
class MxMatmul(Block):
    left: MxDequant = field(default_factory=MxDequant)
    keep: Step = s.same
    dot: sums.Dot = sums.plain

    def __call__(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        a_format: str,
        b_format: str,
        out_dtype: torch.dtype,
    ) -> Tensor:
        operands = self.left(a, a_scale, a_format, s.F32), MxDequant()(b, b_scale, b_format, s.F32)
        return self.dot(*map(self.keep, operands)).to(out_dtype)


mx = Shelf("mx_matmul")
mx.legal("plain", MxMatmul())
mx.legal("through_bfloat16", MxMatmul(keep=s.to_bf16, dot=sums.split_k(4)))
mx.legal("tensor_core", MxMatmul(dot=sums.tensor_core(26)), b_format=["mxfp4"])
mx.faulty(
    "one_code",
    "codes",
    r"the wrong part of output is 1\.17×",
    MxMatmul(MxDequant(table=lambda values: put(values, 5, 3.5))),
    a_format=["mxfp4"],
    numerics=BFLOAT,
)
mx.faulty("through_float16", "narrow", says.OVERFLOW, MxMatmul(keep=s.to_f16))
mx.faulty(
    "last_block_scale",
    "scale",
    f"{says.LAST_COLUMN}|{says.SCALE_INDEX}",
    MxMatmul().given(b_scale=lambda scale: put(scale, (-1, -1), scale[-1, 0])),
    b_format=["mxfp4"],
)
mx.faulty("nibbles_swapped", "packing", says.NIBBLES, MxMatmul(MxDequant(codes=s.swap_pairs)), a_format=["mxfp4"])
mx.faulty("unwritten_rows", "memory", says.UNWRITTEN, MxMatmul().then(w.unwritten_tail(0, 128)))
mx.record(undiagnosed="through_float16")
