"""The INT8, INT4 and NVFP4 quantizers and their decoders."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.mx import element_values
from conformance.selfcheck.kernels.steps import BF16, GRIDS, TINY, Step, Store, put
from conformance.selfcheck.shelf import Shelf

BFLOAT = Numerics(intermediates="bfloat16")


def by_reciprocal(x: Tensor, scale: Tensor) -> Tensor:
    return x * (1 / scale)


def pack(codes: Tensor) -> Tensor:
    nibbles = codes.int() & 15
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).byte()


def unpack(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()


@dataclass(frozen=True)
class Quantizer:
    """`half_step` is added to the greatest code to get a symmetric scale's divisor."""

    seen: Step = s.same
    half_step: float = 0.0
    least_scale: float = TINY
    keep: Step = s.same
    divide: Callable[[Tensor, Tensor], Tensor] = torch.div
    rounding: Step = torch.round
    zero_rounding: Step = torch.round
    clamp: Callable[[Tensor, int, int], Tensor] = torch.clamp
    order: Step = s.same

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
        codes = self.rounding(self.keep(self.divide(x, scale)).nan_to_num().clamp(-1e6, 1e6)) + zero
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
        return pack(self.order(codes.reshape(x.shape))), *rest[: 1 + (format == "uint4")]


int8 = Shelf("int8_quant")
int8.legal("plain", Quantizer().int8)
int8.legal("reciprocal", Quantizer(divide=by_reciprocal).int8)
int8.legal(
    "full_range", Quantizer(half_step=0.5, least_scale=1e-7).int8, numerics=Numerics(full_range=True, min_scale=1e-7)
)
int8.legal("in_bfloat16", Quantizer(keep=s.through(BF16)).int8, numerics=BFLOAT, dtype=["bfloat16"])
int8.faulty("wraps", "saturation", "does not saturate", Quantizer(clamp=lambda q, *_: q).int8)
int8.faulty(
    "stops_at_minus_127",
    "saturation",
    "saturate",
    Quantizer(clamp=lambda q, _, most: q.clamp(-most, most)).int8,
    scheme=["symmetric"],
)
int8.faulty("ties_away", "rounding", says.TIES_AWAY, Quantizer(rounding=s.ties_away).int8, scheme=["symmetric"])
int8.faulty(
    "truncated_zero_point",
    "rounding",
    "rounds down|truncates",
    Quantizer(zero_rounding=torch.trunc).int8,
    without=["scale"],
)
int8.faulty("amax_without_tail", "tails", "amax|only", Quantizer(seen=s.without_tail(8)).int8, granularity=["token"])
int8.faulty("undeclared_full_range", "scale", "full.range|127.5|0.996", Quantizer(half_step=0.5).int8)

int4 = Shelf("int4_quant")
int4.legal("plain", Quantizer().int4)
int4.legal("reciprocal", Quantizer(divide=by_reciprocal).int4)
int4.faulty("nibbles_swapped", "packing", "nibbles swapped", Quantizer(order=s.swap_pairs).int4, format=["uint4"])
int4.faulty("offset_binary", "packing", "offset of 8", Quantizer(order=lambda q: q + 8).int4, format=["int4"])
int4.faulty("ties_up", "rounding", "ties up", Quantizer(rounding=s.ties_up).int4, format=["int4"], dtype=["bfloat16"])
int4.faulty("floored_scale", "zero", "floor on the scale", Quantizer(least_scale=1e-5).int4)


@dataclass(frozen=True)
class Int4Dequant:
    extend: Step = lambda q: (q ^ 8) - 8
    decode: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda q, zero, scale: (q - zero) * scale
    store: Store = s.cast

    def __call__(
        self,
        packed: Tensor,
        scale: Tensor,
        group_size: int,
        out_dtype: torch.dtype,
        zero_point: Tensor | None,
        **_: object,
    ) -> Tensor:
        codes = unpack(packed).unflatten(1, (scale.shape[1], group_size))
        codes, zero = (self.extend(codes), torch.zeros_like(scale)) if zero_point is None else (codes, zero_point)
        return self.store(self.decode(codes, zero[..., None], scale[..., None]).flatten(1), out_dtype)


decoder = Shelf("int4_dequant")
decoder.legal("plain", Int4Dequant())
decoder.legal("folded_zero", Int4Dequant(decode=lambda q, zero, scale: q * scale - zero * scale))
decoder.legal(
    "half_scales",
    w.given(Int4Dequant(), scale=lambda scale: scale.half().float()),
    numerics=Numerics(intermediates="float16"),
)
decoder.faulty("unsigned", "codes", "extend the sign", Int4Dequant(extend=s.same), format=["int4"])
decoder.faulty("half_scale", "narrow", "16-bit", w.given(Int4Dequant(), scale=lambda scale: scale.half().float()))
decoder.faulty(
    "last_zero_point", "packing", "only", w.given(Int4Dequant(), zero_point=lambda z: put(z, (..., -1), z[..., 0]))
)


@dataclass(frozen=True)
class Nvfp4Quant:
    scale_rounding: Step = torch.round
    scale_limit: float = 448.0
    least_scale: float = 0.0
    rounded_scale: bool = True
    divide: Callable[[Tensor, Tensor], Tensor] = torch.div
    rounding: Step = torch.round

    def __call__(self, x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.float().unflatten(1, (x.shape[1] // 16, 16))
        exact = self.divide(self.divide(blocks.abs().amax(-1), torch.tensor(6.0)), global_scale)
        scale = GRIDS["e4m3fn"].snap(exact.clamp(self.least_scale, self.scale_limit), self.scale_rounding)
        used = (scale if self.rounded_scale else exact) * global_scale
        values = GRIDS["e2m1"].snap(self.divide(blocks, used[..., None]).nan_to_num().clamp(-6, 6), self.rounding)
        codes = torch.bucketize(values.abs().contiguous(), element_values("mxfp4")[:8]) + 8 * values.signbit()
        stored = scale.masked_fill(scale > 448, torch.nan).to(torch.float8_e4m3fn)
        return pack(codes.flatten(1)), stored


nvfp4 = Shelf("nvfp4_quant")
nvfp4.legal("plain", Nvfp4Quant())
nvfp4.legal("reciprocals", Nvfp4Quant(divide=by_reciprocal))
nvfp4.legal("normal_scales", Nvfp4Quant(least_scale=2.0**-6), numerics=Numerics(min_scale=2.0**-6))
nvfp4.faulty("scale_rounds_up", "scale", "rounds up", Nvfp4Quant(scale_rounding=torch.ceil))
nvfp4.faulty("scale_overflows", "saturation", "does not saturate", Nvfp4Quant(scale_limit=1e9))
nvfp4.faulty("unrounded_scale", "scale", "unrounded", Nvfp4Quant(rounded_scale=False))
nvfp4.faulty("ties_away", "rounding", says.TIES_AWAY, Nvfp4Quant(rounding=s.ties_away), dtype=["bfloat16"])


@dataclass(frozen=True)
class Nvfp4Dequant:
    product: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda q, scale, whole: q * scale * whole

    def __call__(self, packed: Tensor, scale: Tensor, global_scale: Tensor, out_dtype: torch.dtype) -> Tensor:
        values = element_values("mxfp4")[unpack(packed)]
        return self.product(values, scale.float().repeat_interleave(16, 1), global_scale).to(out_dtype)


nvfp4_decoder = Shelf("nvfp4_dequant")
nvfp4_decoder.legal("plain", Nvfp4Dequant())
nvfp4_decoder.legal("scales_first", Nvfp4Dequant(lambda q, scale, whole: q * (scale * whole)))
nvfp4_decoder.faulty(
    "reciprocal_global", "factor", "reciprocal", Nvfp4Dequant(lambda q, scale, whole: q * scale / whole)
)
nvfp4_decoder.faulty(
    "flushes_scales",
    "codes",
    "zero|subnormal",
    Nvfp4Dequant(lambda q, scale, whole: q * s.flush(2.0**-6)(scale) * whole),
)
nvfp4_decoder.faulty("dense_scales", "strides", says.LAYOUT, w.given(Nvfp4Dequant(), scale=w.as_if_contiguous))
