"""Groups of elements and fields of bits."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_SCALE = torch.finfo(torch.float32).tiny


def tiles(x: Tensor, granularity: str, group_size: int | None = None) -> Tensor:
    """`x` as float32 `[scale rows, rows, scale columns, columns]`, with zeros in partial groups."""
    m, k = x.shape
    rows = {"tensor": max(m, 1), "block": group_size or 1}.get(granularity, 1)
    columns = group_size if group_size and granularity in ("group", "block") else k
    padding = (0, -k % columns, 0, rows - m if granularity == "tensor" else -m % rows)
    padded = F.pad(x.float(), padding) if any(padding) else x.float()
    return padded.reshape(len(padded) // rows, rows, padded.shape[1] // columns, columns)


def untiled(tiled: Tensor, shape: torch.Size) -> Tensor:
    return tiled.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def per_tile(scale: Tensor) -> Tensor:
    """A 2-D scale or zero point, shaped to broadcast over `tiles`."""
    return scale[:, None, :, None]


def dequantized(q: Tensor, scale: Tensor, granularity: str, group_size: int | None = None) -> Tensor:
    return untiled(tiles(q, granularity, group_size) * per_tile(scale), q.shape)


@cache
def _shifts(bits: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(0, bits * count, bits, dtype=dtype, device=device)


def fields(words: Tensor, bits: int, count: int | None = None, run: int = 1) -> Tensor:
    """The first `count` fields of each word, lowest first. Each `run` words give all of one field before the next."""
    shifts = _shifts(bits, count or 8 * words.element_size() // bits, words.dtype, words.device)
    runs = words.unflatten(-1, (words.shape[-1] // run, 1, run))
    return ((runs >> shifts[:, None]) & ((1 << bits) - 1)).flatten(-3)


def joined(parts: Tensor, bits: int, count: int) -> Tensor:
    """Every `count` fields as one int32, the first in the lowest bits."""
    grouped = parts.unflatten(-1, (parts.shape[-1] // count, count)).int()
    return (grouped << _shifts(bits, count, torch.int32, parts.device)).sum(-1, dtype=torch.int32)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Rows of 4-, 6- or 8-bit codes as little-endian streams of bytes."""
    if bits == 6:
        return fields(joined(codes, 6, 4), 8, 3).byte()
    codes = codes.byte()
    return codes if bits == 8 else codes[..., ::2] | (codes[..., 1::2] << 4)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """The inverse of `pack`, for codes of 2 to 8 bits."""
    if bits == 6:
        return fields(joined(packed, 8, 3), 6, 4)
    if 8 % bits:
        return joined(fields(packed, 1), 1, bits)
    return packed if bits == 8 else fields(packed, bits)
