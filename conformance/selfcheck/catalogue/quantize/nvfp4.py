"""The NVFP4 quantizer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import AWAY
from conformance.selfcheck.catalogue.kit import Binary, Numerics, Shelf, Step, s, says
from conformance.selfcheck.kernels.mx import element_values, pack_nibbles


@dataclass(frozen=True)
class Nvfp4Quant:
    scale_rounding: Step = torch.round
    scale_limit: float = 448.0
    least_scale: float = 0.0
    zero_scale: float = 0.0
    rounded_scale: bool = True
    divide: Binary = torch.div
    rounding: Step = torch.round

    def __call__(self, x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.float().unflatten(1, (x.shape[1] // 16, 16))
        exact = self.divide(self.divide(blocks.abs().amax(-1), torch.tensor(6.0)), global_scale)
        scale = s.GRIDS["e4m3fn"].snap(exact.clamp(self.least_scale, self.scale_limit), self.scale_rounding)
        scale = scale.masked_fill(scale == 0, self.zero_scale)
        used = (scale if self.rounded_scale else exact) * global_scale
        values = s.GRIDS["e2m1"].snap(self.divide(blocks, used[..., None]).nan_to_num().clamp(-6, 6), self.rounding)
        codes = torch.bucketize(values.abs().contiguous(), element_values("mxfp4")[:8]) + 8 * values.signbit()
        stored = scale.masked_fill(scale > 448, torch.nan).to(torch.float8_e4m3fn)
        return pack_nibbles(codes.flatten(1)), stored


shelf = Shelf("nvfp4_quant")
shelf.legal("plain", Nvfp4Quant())
shelf.legal("reciprocals", Nvfp4Quant(divide=s.by_reciprocal))
shelf.legal("normal_scales", Nvfp4Quant(least_scale=2.0**-6), numerics=Numerics(min_scale=2.0**-6))
EIGHTH = Numerics(zero_scale=0.125)
shelf.legal("eighth_for_zero", Nvfp4Quant(zero_scale=0.125), numerics=EIGHTH)
shelf.faulty(
    "other_stand_in",
    "zero",
    "magnitude is 0.125$",
    Nvfp4Quant(zero_scale=1),
    numerics=EIGHTH,
    legal_under=Numerics(zero_scale=1.0),
)
shelf.faulty("scale_overflows", "saturation", says.UNSATURATED, Nvfp4Quant(scale_limit=1e9))
shelf.faulty("ties_away", "rounding", says.TIES_AWAY, Nvfp4Quant(rounding=s.ties_away), on="bfloat16", legal_under=AWAY)
shelf.faulty("scale_rounds_up", "scale", "rounds up instead of to nearest", Nvfp4Quant(scale_rounding=torch.ceil))
shelf.faulty("unrounded_scale", "scale", "divides by the unrounded scale", Nvfp4Quant(rounded_scale=False))
