"""`fp8_quant`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.backends.torch.layout import tiles
from conformance.selfcheck.kernels.block import Block
from conformance.selfcheck.kernels.steps import GRIDS, TINY, Binary, Clamp, Step, Store, cast, clamp_to, same


@dataclass(frozen=True)
class Fp8Quant(Block):
    """`limit` sets dynamic scales, and `clamp` gets the format's own maximum."""

    load: Step = same
    magnitude: Step = torch.abs
    amax: Step = same
    bounded: Clamp = torch.clamp_max
    limit: Callable[[str], float] = lambda name: GRIDS[name].greatest
    scale_of: Callable[[Tensor, float], Tensor] = torch.div
    guard: Step = lambda scale: torch.where(scale < TINY, 1.0, scale)
    applied: Step = same
    divide: Binary = torch.div
    clamp: Clamp = clamp_to
    rounding: Step = torch.round
    rounded: Step = same
    store: Store = cast

    def __call__(
        self,
        x: Tensor,
        format: str,
        granularity: str,
        scale: Tensor | None,
        group_size: int | None,
        scale_ub: float | None,
        pad_rows_to: int | None,
    ) -> tuple[Tensor, Tensor]:
        (m, k), grid, values = x.shape, GRIDS[format], self.load(x.float())
        if scale is None:
            amax = self.amax(tiles(self.magnitude(values), granularity, group_size).amax((1, 3)))
            amax = amax if scale_ub is None else self.bounded(amax, scale_ub)
            scale = self.guard(self.scale_of(amax, self.limit(format)))
        scale = scale[:m] if granularity in ("token", "group") else scale
        each = self.applied(scale)
        each = each.repeat_interleave(group_size or 1, 0)[:m] if granularity == "block" else each
        each = each.repeat_interleave(group_size, 1)[:, :k] if group_size else each
        rounded = self.rounded(grid.snap(self.clamp(self.divide(values, each), grid.greatest), self.rounding))
        extra = (0, 0, 0, max((pad_rows_to or 0) - m, 0))
        q = self.store(pad(rounded, extra), getattr(torch, f"float8_{format}"))
        return q, pad(scale, extra) if granularity in ("token", "group") else scale.clone()
