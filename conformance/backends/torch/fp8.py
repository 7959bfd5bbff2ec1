"""The FP8 ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, implements

_LEAST_SCALE = torch.finfo(torch.float32).tiny


def tiles(x: Tensor, granularity: str, group_size: int | None) -> Tensor:
    """`x` as float32 `[scale rows, rows, scale columns, columns]`, with zeros in partial groups."""
    m, k = x.shape
    rows = {"tensor": max(m, 1), "block": group_size or 1}.get(granularity, 1)
    columns = group_size if group_size and granularity in ("group", "block") else k
    padded = F.pad(x.float(), (0, -k % columns, 0, rows - m if granularity == "tensor" else -m % rows))
    return padded.reshape(len(padded) // rows, rows, padded.shape[1] // columns, columns)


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
        dtype = getattr(torch, f"float8_{format}")
        greatest, (m, k) = torch.finfo(dtype).max, x.shape
        tiled, padding = tiles(x, granularity, group_size), max((pad_rows_to or 0) - m, 0)
        if scale is None:
            amax = tiled.abs().amax(dim=(1, 3))
            scale = ((amax.clamp(max=scale_ub) if scale_ub else amax) / greatest).clamp(min=_LEAST_SCALE)
            scale = F.pad(scale, (0, 0, 0, padding if granularity in ("token", "group") else 0))
        # The clamp comes first: torch's cast gives NaN on overflow in some releases.
        quotient = (tiled / scale[: len(tiled), None, :, None]).clamp(-greatest, greatest)
        return F.pad(quotient.flatten(2).flatten(0, 1)[:m, :k], (0, 0, 0, padding)).to(dtype), scale
