"""The INT4, NVFP4 and AWQ decoders."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import HALF
from conformance.selfcheck.catalogue.kit import Block, Shelf, Step, Store, put, s, says, w
from conformance.selfcheck.kernels.awq import Awq, Layer, folded_in_half, plain_order
from conformance.selfcheck.kernels.mx import element_values, repack


@dataclass(frozen=True)
class Int4Dequant(Block):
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
        codes = repack(packed, 8, 4).unflatten(1, (scale.shape[1], group_size))
        codes, zero = (self.extend(codes), torch.zeros_like(scale)) if zero_point is None else (codes, zero_point)
        return self.store(self.decode(codes, zero[..., None], scale[..., None]).flatten(1), out_dtype)


int4 = Shelf("int4_dequant")
int4.legal("plain", Int4Dequant())
int4.legal("folded_zero", Int4Dequant(decode=lambda q, zero, scale: q * scale - zero * scale))
int4.legal("half_scales", Int4Dequant().given(scale=s.to_f16), numerics=HALF)
int4.faulty("unsigned", "codes", "does not extend the sign", Int4Dequant(extend=s.same), on="int4")
int4.faulty("half_scale", "narrow", "rounds scale to float16", Int4Dequant().given(scale=s.to_f16), legal_under=HALF)
int4.faulty(
    "last_zero_point",
    "packing",
    "only the last 128 columns|takes zero_point from the wrong index along k",
    Int4Dequant().given(zero_point=lambda z: put(z, (..., -1), z[..., 0])),
)


@dataclass(frozen=True)
class Nvfp4Dequant(Block):
    product: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda q, scale, whole: q * scale * whole

    def __call__(self, packed: Tensor, scale: Tensor, global_scale: Tensor, out_dtype: torch.dtype) -> Tensor:
        values = element_values("mxfp4")[repack(packed, 8, 4)]
        return self.product(values, scale.float().repeat_interleave(16, 1), global_scale).to(out_dtype)


nvfp4 = Shelf("nvfp4_dequant")
nvfp4.legal("plain", Nvfp4Dequant())
nvfp4.legal("scales_first", Nvfp4Dequant(lambda q, scale, whole: q * (scale * whole)))
nvfp4.faulty(
    "flushes_scales",
    "codes",
    says.SUBNORMAL_SCALES,
    Nvfp4Dequant(lambda q, scale, whole: q * s.flush(2.0**-6)(scale) * whole),
)
nvfp4.faulty(
    "reciprocal_global",
    "factor",
    "takes global_scale for its reciprocal",
    Nvfp4Dequant(lambda q, scale, whole: q * scale / whole),
)
nvfp4.faulty("dense_scales", "strides", says.STRIDES, Nvfp4Dequant().given(scale=w.as_if_contiguous))
nvfp4.record(undiagnosed="flushes_scales")

awq = Shelf("awq_dequant")
awq.legal("plain", Awq().dequant)
awq.legal("folded_in_half", Awq(Layer(decode=folded_in_half)).dequant, on="float16", numerics=HALF)
awq.faulty("truncates", "rounding", says.TRUNCATES, Awq(store=s.cast_truncating).dequant, on="bfloat16")
awq.faulty(
    "zeros_in_plain_order", "packing", "zero points' nibbles in plain order", Awq(Layer(zeros=plain_order)).dequant
)
awq.faulty(
    "group_edge",
    "packing",
    "only (rows 31 mod 32|row 127)$",
    Awq(Layer(group=lambda row, size: (row + 1) // size)).dequant,
)
