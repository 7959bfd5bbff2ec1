"""Ways to compute `a @ b.T`, for `a[..., M, K]` and `b[..., N, K]` in float32."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from conformance.selfcheck.kernels.steps import F32, Step, same, to_bits, whole

Dot: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def plain(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.mT


def in_float64(a: Tensor, b: Tensor) -> Tensor:
    return plain(a.double(), b.double()).float()


def backwards(a: Tensor, b: Tensor) -> Tensor:
    return plain(a.flip(-1), b.flip(-1))


def remainder_dropped(a: Tensor, b: Tensor) -> Tensor:
    """Split-K in four, whose parts round down to whole blocks."""
    k = whole(a.shape[-1], 128) or a.shape[-1]
    return plain(a[..., :k], b[..., :k])


def one_term_twice(a: Tensor, b: Tensor) -> Tensor:
    """Two halves of K that overlap by one."""
    middle = a.shape[-1] // 2
    return plain(a[..., : middle + 1], b[..., : middle + 1]) + plain(a[..., middle:], b[..., middle:])


def _pieces(a: Tensor, b: Tensor, length: int) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(a.split(length, -1), b.split(length, -1), strict=True)


def _parts(a: Tensor, b: Tensor, count: int) -> list[Tensor]:
    """Up to `count` partial sums, each over whole runs of 32."""
    return [plain(*piece) for piece in _pieces(a, b, 32 * -(-a.shape[-1] // (32 * count)))]


def running(length: int, keep: Step = same) -> Dot:
    """One accumulator, which takes `length` products at a time and is rounded by `keep`."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        total = torch.tensor(0.0)
        for piece in _pieces(a, b, length):
            total = keep(total + plain(*piece))
        return total

    return dot


def split_k(count: int, keep: Step = same) -> Dot:
    """Partial sums that are stored through `keep`, and then added in float32."""
    return lambda a, b: torch.stack([keep(part) for part in _parts(a, b, count)]).sum(0)


def atomics(count: int, keep: Step = same) -> Dot:
    """Partial sums that arrive in another order on each call."""
    generator = torch.Generator().manual_seed(count)

    def dot(a: Tensor, b: Tensor) -> Tensor:
        parts, total = _parts(a, b, count), torch.tensor(0.0)
        for index in torch.randperm(len(parts), generator=generator).tolist():
            total = keep(total + keep(parts[index]))
        return total

    return dot


def racing(least_k: int, chance: float) -> Dot:
    """Split-K from `least_k` on, in which one element now and then loses one of its eight updates."""
    generator = torch.Generator().manual_seed(least_k)

    def dot(a: Tensor, b: Tensor) -> Tensor:
        if a.shape[-1] < least_k or not a.numel():
            return plain(a, b)
        parts = torch.stack(_parts(a, b, 8))
        if torch.rand((), generator=generator) < chance:
            parts.view(-1)[torch.randint(parts.numel(), (), generator=generator)] = 0
        return parts.sum(0)

    return dot


def _promoted(window: Dot, promote_every: int | None) -> Dot:
    return lambda a, b: torch.stack([window(*piece) for piece in _pieces(a, b, promote_every or a.shape[-1])]).sum(0)


def truncating(bits: int, promote_every: int | None = None) -> Dot:
    """An accumulator of `bits` significant bits, truncated after each 32 products."""
    return _promoted(running(32, to_bits(bits, torch.trunc)), promote_every)


def tensor_core(bits: int, promote_every: int | None = None) -> Dot:
    """Each 32 products and the accumulator are aligned to the greatest, truncated to `bits` and added."""

    def window(a: Tensor, b: Tensor) -> Tensor:
        total = plain(a[..., :0], b[..., :0])
        for left, right in _pieces(a, b, 32):
            terms = left.unsqueeze(-2) * right.unsqueeze(-3)
            greatest = torch.maximum(terms.abs().amax(-1), total.abs()).clamp_min(2.0**-100)
            step = (greatest.view(torch.int32) & 0x7F800000).view(F32) * 2.0 ** (1 - bits)
            total = (terms.div_(step.unsqueeze(-1)).trunc_().sum(-1) + (total / step).trunc()) * step
        return total

    def in_bands(a: Tensor, b: Tensor) -> Tensor:
        """All terms of a large product would not fit in memory."""
        return torch.cat([window(band, b) for band in a.split(32, -2)], -2)

    return _promoted(in_bands, promote_every)
