"""Reported bugs of `scaled_mm` and `fp8_weight_matmul`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.selfcheck.catalogue.declared import BFLOAT
from conformance.selfcheck.catalogue.kit import Shelf, says, w
from conformance.selfcheck.catalogue.reported.base import SIXTEEN_BITS, right

_WRONG_PRIMITIVE = "the cached primitive is for another dtype"
_weight_matmul = right("fp8_weight_matmul")


def parts_end_inside_tiles(arguments: dict[str, Any]) -> bool:
    """There are eight parts, or as many fewer as leaves each a whole tile."""
    (m, k), parts = arguments["a"].shape, 8
    while parts > 1 and -(-k // parts) < 128:
        parts //= 2
    return m <= 8 and parts > 1 and -(-k // parts) % 128 != 0


def _saturated_sums(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T`, with each two neighbouring products added in a saturating int16. It goes by tiles that fit a cache."""
    a_pairs, b_pairs = (pad(x, (0, x.shape[1] % 2)).unflatten(1, (-1, 2)).permute(1, 2, 0).contiguous() for x in (a, b))
    total = torch.zeros(len(a), len(b), dtype=torch.float64)
    for rows, left in zip(total.split(32), a_pairs.split(32, 2), strict=True):
        for tile, other in zip(rows.split(128, 1), b_pairs.split(128, 2), strict=True):
            for u, v in zip(left.split(64), other.split(64), strict=True):  # float32 holds 64 such sums exactly
                sums = (u[:, 0, :, None] * v[:, 0, None]).addcmul_(u[:, 1, :, None], v[:, 1, None])
                tile += sums.clamp_(-32768, 32767).sum(0)
    return total


def saturating_pairs(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out_dtype: torch.dtype, bias: Tensor | None
) -> Tensor:
    sums = _saturated_sums(a.float() + 128, b.float()) - 128 * b.sum(1)
    y = sums.float() * a_scale * b_scale.T
    return (y if bias is None else y + bias).to(out_dtype)


def in_tile_order(bias: Tensor) -> Tensor:
    """Each 32 columns, as four runs of four pairs, transposed."""
    return bias.reshape(-1, 4, 4, 2).transpose(1, 2).flatten()


class CachedByShape:
    """Keeps the primitive of its latest shape."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, ...], torch.dtype] = {}

    def __call__(self, **arguments: Any) -> Tensor:
        x = arguments["x"]
        shape = (*x.shape, len(arguments["weight"]))
        self._latest = {shape: self._latest.get(shape, x.dtype)}
        if self._latest[shape] != x.dtype:
            raise RuntimeError(_WRONG_PRIMITIVE)
        return _weight_matmul(**arguments)


scaled = Shelf("scaled_mm")
# https://github.com/ROCm/aiter/issues/5286
# Up to 8 tokens, K is split in eight, and each part is read in whole tiles of 128. If a part is no multiple of 128, as
# at K = 12800, the last one reads past K and the result is NaN.
scaled.faulty(
    "reported_split_ends_inside_tile",
    "tails",
    says.STALE,
    w.only_if(parts_end_inside_tiles, w.then(right("scaled_mm"), lambda y: y * torch.nan), right("scaled_mm")),
    without=["a_zero", "bias"],
    on="e4m3fn block",
    out_dtype=SIXTEEN_BITS,
)
# https://github.com/pytorch/pytorch/pull/136942
# Without VNNI, oneDNN makes one operand unsigned by adding 128, and adds pairs of products in a saturating int16. It
# takes two neighbouring codes of one sign that are large in both operands.
scaled.faulty(
    "reported_pairs_saturate_int16",
    "narrow",
    says.OVERFLOW,
    saturating_pairs,
    on="int8 tensor token",
    where="m > 0",
)

weight_only = Shelf("fp8_weight_matmul", format=["e4m3fn"])
# https://github.com/sgl-project/sglang/pull/35020
# The bias is put in Marlin's tile order, but is added after the kernel, to columns in their own order. It takes a bias
# that is not constant.
weight_only.faulty(
    "reported_bias_in_tile_order",
    "packing",
    "bias.*(order|permuted)|takes bias from the wrong index",
    w.given(_weight_matmul, bias=in_tile_order),
    dtype=SIXTEEN_BITS,
    where="n % 64 == 0 and k % 128 == 0",
    numerics=BFLOAT,
)
# https://github.com/vllm-project/vllm/pull/27472
# The key of a cached oneDNN primitive has no dtype, so a call that follows one of the same M, N and K in another dtype
# crashes. The reported product has unquantized weights.
weight_only.faulty(
    "reported_cache_key_without_dtype", "memory", f"{says.EARLIER_CALL}|{_WRONG_PRIMITIVE}", CachedByShape()
)

scaled.record(undiagnosed="reported_split_ends_inside_tile")
weight_only.record(undiagnosed="reported_cache_key_without_dtype")
