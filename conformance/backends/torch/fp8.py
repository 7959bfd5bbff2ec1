"""FP8 quantization and conversion, and the weight-only product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, implements
from conformance.backends.torch.layout import LEAST_SCALE, dequantized, per_tile, tiles, untiled


def encoded(quotient: Tensor, format: str) -> Tensor:
    # The clamp comes first: torch's cast gives NaN on overflow in some releases.
    dtype = getattr(torch, f"float8_{format}")
    return quotient.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


class Fp8Ops(Backend):
    @implements("fp8_quant")
    def fp8_quant(
        self,
        x: Tensor,
        format: str,
        granularity: str,
        scale: Tensor | None,
        group_size: int | None,
        scale_ub: float | None,
        pad_rows_to: int | None,
    ) -> tuple[Tensor, Tensor]:
        tiled, padding = tiles(x, granularity, group_size), max((pad_rows_to or 0) - len(x), 0)
        if scale is None:
            amax, greatest = tiled.abs().amax(dim=(1, 3)), torch.finfo(getattr(torch, f"float8_{format}")).max
            scale = ((amax.clamp(max=scale_ub) if scale_ub else amax) / greatest).clamp(min=LEAST_SCALE)
            scale = F.pad(scale, (0, 0, 0, padding if granularity in ("token", "group") else 0))
        quotient = untiled(tiled / per_tile(scale[: len(tiled)]), x.shape)
        return encoded(F.pad(quotient, (0, 0, 0, padding)) if padding else quotient, format), scale

    @implements("fp8_dequant")
    def fp8_dequant(
        self, q: Tensor, scale: Tensor, granularity: str, out_dtype: torch.dtype, group_size: int | None
    ) -> Tensor:
        return dequantized(q, scale, granularity, group_size).to(out_dtype)

    @implements("fp8_to_fnuz")
    def fp8_to_fnuz(self, q: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return (q.float() / 2).to(torch.float8_e4m3fnuz), scale * 2

    @implements("kv_cache_quant")
    def kv_cache_quant(
        self, k: Tensor, v: Tensor, k_scale: Tensor, v_scale: Tensor, slot_mapping: Tensor, slots: int, format: str
    ) -> tuple[Tensor, Tensor]:
        kept = slot_mapping >= 0

        def cache(x: Tensor, scale: Tensor) -> Tensor:
            codes = encoded(x[kept].float() / scale[:, None], format)
            rows = torch.zeros((slots, *x.shape[1:]), dtype=torch.uint8, device=x.device)
            rows[slot_mapping[kept]] = codes.view(torch.uint8)
            return rows.view(codes.dtype)

        return cache(k, k_scale), cache(v, v_scale)

    @implements("fp8_weight_matmul")
    def fp8_weight_matmul(
        self, x: Tensor, weight: Tensor, scale: Tensor, granularity: str, bias: Tensor | None
    ) -> Tensor:
        y = x.float() @ dequantized(weight, scale, granularity, 128).T
        return (y if bias is None else y + bias).to(x.dtype)
