"""Groups of elements and fields of bits."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_SCALE = torch.finfo(torch.float32).tiny


def looked_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, which this is several times as fast as."""
    return table.index_select(0, index.flatten().int()).view(*index.shape, *table.shape[1:])


@cache
def _values_of_bytes(dtype: torch.dtype) -> Tensor:
    return torch.arange(256).byte().view(dtype).float()


def widened(x: Tensor) -> Tensor:
    """As float32. On a CPU, torch's own cast from FP8 is slower than a table."""
    if (dtype := x.dtype).itemsize == 1 and dtype.is_floating_point and x.is_cpu:
        return looked_up(_values_of_bytes(dtype), x.view(torch.uint8))
    return x.float()


def tiles(x: Tensor, granularity: str, group_size: int | None = None) -> Tensor:
    """`x` as float32 `[scale rows, rows, scale columns, columns]`, with zeros in partial groups."""
    m, k = x.shape
    rows = {"tensor": max(m, 1), "block": group_size or 1}.get(granularity, 1)
    columns = group_size if group_size and granularity in ("group", "block") else k
    padding = (0, -k % columns, 0, rows - m if granularity == "tensor" else -m % rows)
    padded = F.pad(widened(x), padding) if any(padding) else widened(x)
    return padded.reshape((m + padding[3]) // rows, rows, (k + padding[1]) // columns, columns)


def untiled(tiled: Tensor, shape: torch.Size) -> Tensor:
    return tiled.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def per_tile(scale: Tensor) -> Tensor:
    """A 2-D scale or zero point, shaped to broadcast over `tiles`."""
    return scale[:, None, :, None]


def dequantized(q: Tensor, scale: Tensor, granularity: str, group_size: int | None = None) -> Tensor:
    return untiled(tiles(q, granularity, group_size) * per_tile(scale), q.shape)


@cache
def _shifts(bits: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(0, bits * count, bits, dtype=dtype, device=device)[:, None]


def fields(words: Tensor, bits: int, count: int | None = None, run: int = 1) -> Tensor:
    """The first `count` fields of each word, lowest first. Each `run` words give all of one field before the next."""
    (*outer, length), dtype = words.shape, words.dtype
    count = count or 8 * dtype.itemsize // bits
    if bits == 4 and count == 2 and dtype is torch.uint8:
        if run == length:
            return torch.cat([words & 15, words >> 4], dim=-1)
        if run == 1:
            pairs = words.to(torch.int16, memory_format=torch.contiguous_format)
            return ((pairs | pairs << 4) & 0x0F0F).flatten().view(torch.uint8).view(*outer, 2 * length)
    shifted = words.view(*outer, length // run, 1, run) >> _shifts(bits, count, dtype, words.device)
    return shifted.bitwise_and_((1 << bits) - 1).flatten(-3)


def joined(parts: Tensor, bits: int, count: int) -> Tensor:
    """Every `count` fields as one int32, the first in the lowest bits."""
    *outer, length = parts.shape
    grouped = parts.view(*outer, length // count, count, 1).int()
    return (grouped << _shifts(bits, count, torch.int32, parts.device)).sum((-2, -1), dtype=torch.int32)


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
