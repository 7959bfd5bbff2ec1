"""INT8 and INT4 quantization."""

import torch
from torch import Tensor

from conformance.api import Backend, implements
from conformance.backends.torch.layout import LEAST_SCALE, pack, per_tile, tiles, unpack, untiled


def _fitted(tiled: Tensor, least: int, greatest: int, *, symmetric: bool) -> tuple[Tensor, Tensor | None]:
    """The dynamic scale and zero point."""
    if symmetric:
        return (tiled.abs().amax(dim=(1, 3)) / greatest).clamp(min=LEAST_SCALE), None
    low, high = tiled.amin(dim=(1, 3)).clamp(max=0), tiled.amax(dim=(1, 3)).clamp(min=0)
    # The range can overflow float32 where the scale does not.
    scale = ((high.double() - low) / (greatest - least)).float().clamp(min=LEAST_SCALE)
    return scale, (least - (low / scale).round()).nan_to_num().int()


def _codes(tiled: Tensor, scale: Tensor, zero_point: Tensor | None, least: int, greatest: int) -> Tensor:
    steps = (tiled / per_tile(scale)).round()
    return (steps if zero_point is None else steps + per_tile(zero_point)).clamp(least, greatest).to(torch.int8)


class IntegerOps(Backend):
    @implements("int8_quant")
    def int8_quant(
        self, x: Tensor, granularity: str, scheme: str, scale: Tensor | None, zero_point: Tensor | None
    ) -> tuple[Tensor, ...]:
        tiled = tiles(x, granularity)
        if scale is None:
            scale, zero_point = _fitted(tiled, -128, 127, symmetric=scheme == "symmetric")
        q = untiled(_codes(tiled, scale, zero_point, -128, 127), x.shape)
        return (q, scale) if zero_point is None else (q, scale, zero_point)

    @implements("int4_quant")
    def int4_quant(self, x: Tensor, format: str, group_size: int) -> tuple[Tensor, ...]:
        tiled, (least, greatest) = tiles(x, "group", group_size), (-8, 7) if format == "int4" else (0, 15)
        scale, zero_point = _fitted(tiled, least, greatest, symmetric=format == "int4")
        packed = pack(untiled(_codes(tiled, scale, zero_point, least, greatest), x.shape) & 15, 4)
        return (packed, scale) if zero_point is None else (packed, scale, zero_point)

    @implements("int4_dequant")
    def int4_dequant(
        self,
        packed: Tensor,
        scale: Tensor,
        format: str,
        group_size: int,
        out_dtype: torch.dtype,
        zero_point: Tensor | None,
    ) -> Tensor:
        nibbles = unpack(packed, 4).to(torch.int8)
        steps = tiles((nibbles ^ 8) - 8 if format == "int4" else nibbles, "group", group_size)
        if zero_point is not None:
            steps = steps - per_tile(zero_point)
        return untiled(steps * per_tile(scale), nibbles.shape).to(out_dtype)
