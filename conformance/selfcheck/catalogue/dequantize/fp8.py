"""The FP8 decoder, and the conversion to fnuz."""

from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT
from conformance.selfcheck.catalogue.kit import Binary, Block, Shelf, Step, Store, s, says, w


@dataclass(frozen=True)
class Dequant(Block):
    decode: Step = Tensor.float
    multiply: Binary = torch.mul
    store: Store = s.cast

    def __call__(
        self, q: Tensor, scale: Tensor, granularity: str, out_dtype: torch.dtype, group_size: int | None, **_: object
    ) -> Tensor:
        if group_size:
            scale = scale.repeat_interleave(group_size if granularity == "block" else 1, 0)[: len(q)]
            scale = scale.repeat_interleave(group_size, 1)[:, : q.shape[1]]
        return self.store(self.multiply(self.decode(q), scale), out_dtype)


dequant = Shelf("fp8_dequant")
dequant.legal("plain", Dequant())
dequant.legal("in_float64", Dequant(multiply=lambda q, scale: q.double() * scale))
dequant.legal("in_bfloat16", Dequant(multiply=s.product_in_bfloat16), numerics=BFLOAT)
dequant.faulty("saturates", "saturation", says.NO_INFINITY, Dequant(store=s.cast_saturating), on="e5m2")
dequant.faulty(
    "nan_as_480",
    "codes",
    "a number where the reference is NaN",
    Dequant(lambda q: q.float().nan_to_num(480.0)),
    on="e4m3fn",
)
dequant.faulty(
    "fnuz_as_fn", "fnuz", "decodes as e4m3fn$", Dequant(lambda q: q.view(torch.float8_e4m3fn).float()), on="e4m3fnuz"
)
dequant.faulty(
    "undeclared_bfloat16",
    "narrow",
    "multiplies in bfloat16|rounds scale to bfloat16",
    Dequant(multiply=s.product_in_bfloat16),
    on="bfloat16",
    legal_under=BFLOAT,
)
dequant.faulty("overruns", "memory", says.OVERRUN, Dequant().then(w.overrunning(8)))


def to_fnuz(q: Tensor, scale: Tensor, zero: int = 0, factor: float = 2.0) -> tuple[Tensor, Tensor]:
    codes = q.view(torch.uint8)
    return codes.masked_fill(codes == 0x80, zero).view(torch.float8_e4m3fnuz), scale * factor


fnuz = Shelf("fp8_to_fnuz")
fnuz.legal("by_bits", to_fnuz)
fnuz.legal("by_value", lambda q, scale: ((q.float() / 2).to(torch.float8_e4m3fnuz), 2 * scale))
fnuz.faulty("keeps_negative_zero", "fnuz", "keeps negative zero as 0x80", lambda q, scale: to_fnuz(q, scale, zero=0x80))
fnuz.faulty("keeps_the_scale", "factor", "does not double the scale", lambda q, scale: to_fnuz(q, scale, factor=1.0))
fnuz.faulty("in_place", "memory", "changed its input scale$", lambda q, scale: to_fnuz(q, scale.mul_(2), factor=1.0))
