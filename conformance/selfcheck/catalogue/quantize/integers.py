"""The INT8 and INT4 quantizers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import AWAY, BFLOAT
from conformance.selfcheck.catalogue.kit import Binary, Numerics, Shelf, Step, s, says
from conformance.selfcheck.kernels.mx import pack_nibbles


@dataclass(frozen=True)
class Quantizer:
    """`half_step` is added to the greatest code to get a symmetric scale's divisor."""

    seen: Step = s.same
    half_step: float = 0.0
    least_scale: float = s.TINY
    keep: Step = s.same
    divide: Binary = torch.div
    rounding: Step = torch.round
    zero_rounding: Step = torch.round
    clamp: Callable[[Tensor, int, int], Tensor] = torch.clamp
    order: Step = s.same
    zero_first: bool = False

    def rows(
        self, x: Tensor, least: int, most: int, asymmetric: bool, scale: Tensor | None, zero: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row of `x` is one group."""
        if scale is None:
            padded = torch.nn.functional.pad(self.seen(x), (0, 1))
            low, high = padded.amin(1, keepdim=True), padded.amax(1, keepdim=True)
            scale = (high - low) / (most - least) if asymmetric else torch.maximum(-low, high) / (most + self.half_step)
            scale = self.keep(scale).clamp(min=self.least_scale)
            zero = (least - self.zero_rounding(low / scale)).clamp(least, most) if asymmetric else None
        zero = torch.zeros_like(scale) if zero is None else zero
        quotient = self.keep(self.divide(x, scale)).nan_to_num().clamp(-1e6, 1e6)
        codes = self.rounding(self.keep(quotient + zero)) if self.zero_first else self.rounding(quotient) + zero
        return self.clamp(codes, least, most), scale, zero.int()

    def int8(
        self, x: Tensor, granularity: str, scheme: str, scale: Tensor | None, zero_point: Tensor | None
    ) -> tuple[Tensor, ...]:
        groups = x.float().reshape(1, -1) if granularity == "tensor" else x.float()
        codes, *rest = self.rows(groups, -128, 127, scheme == "asymmetric", scale, zero_point)
        return codes.reshape(x.shape).int().to(torch.int8), *rest[: 1 + (scheme == "asymmetric")]

    def int4(self, x: Tensor, format: str, group_size: int) -> tuple[Tensor, ...]:
        least, most = (0, 15) if format == "uint4" else (-8, 7)
        codes, *rest = self.rows(x.float().reshape(-1, group_size), least, most, format == "uint4", None, None)
        rest = [part.reshape(len(x), x.shape[1] // group_size) for part in rest]
        return pack_nibbles(self.order(codes.reshape(x.shape))), *rest[: 1 + (format == "uint4")]


int8 = Shelf("int8_quant")
int8.legal("plain", Quantizer().int8)
int8.legal("reciprocal", Quantizer(divide=s.by_reciprocal).int8)
int8.legal(
    "full_range", Quantizer(half_step=0.5, least_scale=1e-7).int8, numerics=Numerics(full_range=True, min_scale=1e-7)
)
int8.legal("in_bfloat16", Quantizer(keep=s.to_bf16).int8, on="bfloat16", numerics=BFLOAT)
int8.legal("declared_ties_away", Quantizer(rounding=s.ties_away).int8, on="symmetric", numerics=AWAY)
int8.legal("static_only", Quantizer().int8, static=[True])
int8.legal(
    "zero_point_first",
    Quantizer(keep=s.to_bf16, zero_first=True).int8,
    on="asymmetric bfloat16",
    numerics=replace(BFLOAT, zero_point_first=True),
)
int8.faulty("declares_ties_away", "rounding", "rounds ties to even$", Quantizer().int8, on="symmetric", numerics=AWAY)
int8.faulty("wraps", "saturation", says.UNSATURATED, Quantizer(clamp=lambda q, *_: q).int8)
int8.faulty(
    "stops_at_minus_127",
    "saturation",
    "saturates at -127,",
    Quantizer(clamp=lambda q, _, most: q.clamp(-most, most)).int8,
    on="symmetric",
)
int8.faulty(
    "ties_away", "rounding", says.TIES_AWAY, Quantizer(rounding=s.ties_away).int8, on="symmetric", legal_under=AWAY
)
int8.faulty(
    "truncated_zero_point",
    "rounding",
    "zero_point is 1 too low",
    Quantizer(zero_rounding=torch.trunc).int8,
    without=["scale"],
)
int8.faulty(
    "undeclared_full_range",
    "scale",
    r"scale is 0\.99608×",
    Quantizer(half_step=0.5).int8,
    legal_under=Numerics(full_range=True),
)
int8.faulty(
    "amax_without_tail",
    "tails",
    "leaves the last [1-7] columns out of amax",
    Quantizer(seen=s.without_tail(8)).int8,
    on="token",
)

int4 = Shelf("int4_quant")
int4.legal("plain", Quantizer().int4)
int4.legal("reciprocal", Quantizer(divide=s.by_reciprocal).int4)
int4.faulty(
    "floored_scale",
    "zero",
    "floors the scale at 1e-05",
    Quantizer(least_scale=1e-5).int4,
    legal_under=Numerics(min_scale=1e-5),
)
int4.faulty("ties_up", "rounding", "rounds ties up", Quantizer(rounding=s.ties_up).int4, on="int4 bfloat16")
int4.faulty("nibbles_swapped", "packing", says.NIBBLES, Quantizer(order=s.swap_pairs).int4, on="uint4")
int4.faulty(
    "offset_binary", "packing", "stores codes with an offset of 8$", Quantizer(order=lambda q: q + 8).int4, on="int4"
)
int8.record(undiagnosed="amax_without_tail", misdiagnosed="declares_ties_away")
