"""The FP8 decoder, the conversion to fnuz and the KV cache."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.steps import BF16, GRIDS, Step, Store
from conformance.selfcheck.shelf import Shelf


@dataclass(frozen=True)
class Dequant:
    decode: Step = Tensor.float
    multiply: Callable[[Tensor, Tensor], Tensor] = torch.mul
    store: Store = s.cast

    def __call__(
        self, q: Tensor, scale: Tensor, granularity: str, out_dtype: torch.dtype, group_size: int | None, **_: object
    ) -> Tensor:
        if group_size:
            scale = scale.repeat_interleave(group_size if granularity == "block" else 1, 0)[: len(q)]
            scale = scale.repeat_interleave(group_size, 1)[:, : q.shape[1]]
        return self.store(self.multiply(self.decode(q), scale), out_dtype)


def in_bfloat16(q: Tensor, scale: Tensor) -> Tensor:
    return (q.to(BF16) * scale.to(BF16)).float()


dequant = Shelf("fp8_dequant")
dequant.legal("plain", Dequant())
dequant.legal("in_float64", Dequant(multiply=lambda q, scale: q.double() * scale))
dequant.legal("in_bfloat16", Dequant(multiply=in_bfloat16), numerics=Numerics(intermediates="bfloat16"))
dequant.faulty("undeclared_bfloat16", "narrow", "16-bit", Dequant(multiply=in_bfloat16), out_dtype=["bfloat16"])
dequant.faulty("nan_as_480", "codes", "NaN", Dequant(lambda q: q.float().nan_to_num(480.0)), format=["e4m3fn"])
dequant.faulty("saturates", "saturation", "saturates", Dequant(store=s.cast_saturating), format=["e5m2"])
dequant.faulty(
    "fnuz_as_fn",
    "fnuz",
    "decodes as e4m3fn|2×",
    Dequant(lambda q: q.view(torch.float8_e4m3fn).float()),
    format=["e4m3fnuz"],
)
dequant.faulty("overruns", "memory", says.OVERRUN, w.then(Dequant(), w.overrunning(8)))


def to_fnuz(q: Tensor, scale: Tensor, zero: int = 0, factor: float = 2.0) -> tuple[Tensor, Tensor]:
    codes = q.view(torch.uint8)
    return codes.masked_fill(codes == 0x80, zero).view(torch.float8_e4m3fnuz), scale * factor


fnuz = Shelf("fp8_to_fnuz")
fnuz.legal("by_bits", to_fnuz)
fnuz.legal("by_value", lambda q, scale: ((q.float() / 2).to(torch.float8_e4m3fnuz), 2 * scale))
fnuz.faulty("keeps_negative_zero", "fnuz", "0x80", lambda q, scale: to_fnuz(q, scale, zero=0x80))
fnuz.faulty("keeps_the_scale", "factor", "does not double", lambda q, scale: to_fnuz(q, scale, factor=1.0))
fnuz.faulty("in_place", "memory", "changed its input", lambda q, scale: to_fnuz(q, scale.mul_(2), factor=1.0))


@dataclass(frozen=True)
class KvCache:
    divide: Callable[[Tensor, Tensor], Tensor] = torch.div
    rounding: Step = torch.round
    limit: float | None = None
    kept: Step = lambda slots: slots >= 0
    cache: Callable[[tuple[int, ...]], Tensor] = torch.zeros

    def __call__(
        self,
        k: Tensor,
        v: Tensor,
        k_scale: Tensor,
        v_scale: Tensor,
        slot_mapping: Tensor,
        slots: int,
        format: str,
        **_: object,
    ) -> tuple[Tensor, ...]:
        grid, kept, caches = GRIDS[format], self.kept(slot_mapping), []
        most = self.limit or grid.greatest
        for x, scale in ((k, k_scale), (v, v_scale)):
            cache = self.cache((slots, *x.shape[1:]))
            codes = grid.snap(self.divide(x.float(), scale[:, None]).clamp(-most, most), self.rounding)
            cache[slot_mapping[kept]] = codes[kept]
            caches.append(cache.to(getattr(torch, f"float8_{format}")))
        return tuple(caches)


cache = Shelf("kv_cache_quant")
cache.legal("plain", KvCache())
cache.legal("reciprocal", KvCache(divide=lambda x, scale: x * (1 / scale)))
cache.legal("up_to_224", KvCache(limit=224), format=["e4m3fnuz"], numerics=Numerics(fp8_max=224))
cache.faulty(
    "one_scale", "factor", "k_scale for v_scale", w.rewired(KvCache(), lambda given: {"v_scale": given["k_scale"]})
)
cache.faulty("writes_padding", "sentinel", "slot of -1", KvCache(kept=lambda slots: slots >= -1))
cache.faulty("saturates_at_448", "fnuz", "saturate|NaN", KvCache(limit=448), format=["e4m3fnuz"])
cache.faulty("ties_away", "rounding", says.TIES_AWAY, KvCache(rounding=s.ties_away), format=["e5m2"])
cache.faulty("cache_not_cleared", "memory", says.STALE, KvCache(cache=torch.empty))
