"""The merge of two partial attention results."""

from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT
from conformance.selfcheck.catalogue.kit import Block, Numerics, Shelf, Step, s, says, w


@dataclass(frozen=True)
class Merge(Block):
    peak: Step = lambda lse: lse.amax(0).nan_to_num(neginf=0.0)
    exp: Step = torch.exp
    log: Step = torch.log
    keep: Step = s.same
    skips_empty: bool = True
    least_total: float = 1e-30

    def __call__(
        self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, return_lse: bool | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        parts, lse = torch.stack([out_a, out_b]).float(), torch.stack([lse_a, lse_b])
        peak = self.peak(lse)
        weights = self.exp(lse - peak)
        total = weights.sum(0)
        if self.skips_empty:
            parts = torch.where(lse.isinf()[..., None], 0.0, parts)
        shares = self.keep(weights / total.clamp(min=self.least_total))
        out = self.keep(shares[..., None] * parts).sum(0).to(out_a.dtype)
        return (out, peak + self.log(total)) if return_lse else out


shelf = Shelf("attention_merge")
shelf.legal("plain", Merge())
shelf.legal("base_2_inside", Merge(exp=lambda x: torch.exp2(x * 1.4426950408889634)))
shelf.legal("in_bfloat16", Merge(keep=s.to_bf16), numerics=BFLOAT)
shelf.legal("finite_empty_parts", Merge(skips_empty=False), numerics=Numerics(finite_empty_parts=True))
shelf.faulty(
    "multiplies_empty_part",
    "zero",
    "its NaN is multiplied by zero",
    Merge(skips_empty=False),
    legal_under=Numerics(finite_empty_parts=True),
)
shelf.faulty("both_empty", "zero", "only where both parts are empty", Merge(least_total=0.0))
shelf.faulty(
    "undeclared_bfloat16",
    "narrow",
    "rounds the shares to bfloat16",
    Merge(keep=s.to_bf16),
    on="bfloat16",
    legal_under=BFLOAT,
)
shelf.faulty("base_2", "mask", "takes the log-sum-exps to be in base 2", Merge(exp=torch.exp2, log=torch.log2))
shelf.faulty("no_peak_taken_off", "mask", says.NO_MAXIMUM, Merge(peak=lambda lse: torch.zeros_like(lse[0])))
shelf.faulty("whole_vectors", "tails", says.UNWRITTEN, Merge().then(w.unwritten_tail(2, 16)))
shelf.faulty("dense_lse", "strides", says.STRIDES, Merge().given(lse_b=w.as_if_contiguous))
