"""Codes narrower than a byte, packed along the last axis."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.formats.numbers import Array

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def pack_bits(codes: Array, bits: int) -> Array:
    """Pack codes into uint8 as one little-endian stream: the first code takes the lowest bits."""
    count, size = 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)
    return _regroup(codes, count, bits, size, 8)


def unpack_bits(packed: Array, bits: int) -> Array:
    """The inverse of `pack_bits`."""
    count, size = 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)
    return _regroup(packed, size, 8, count, bits)


def _regroup(fields: Array, count: int, bits: int, new_count: int, new_bits: int) -> Array:
    """Read each `count` fields of `bits` bits as `new_count` fields of `new_bits` bits."""
    wide: type[np.integer] = np.uint8 if count * bits == 8 else np.uint32
    word = fields[..., ::count].astype(wide)
    for index in range(1, count):
        word |= fields[..., index::count].astype(wide) << (bits * index)
    result = np.empty((*word.shape[:-1], word.shape[-1] * new_count), np.uint8)
    for index in range(new_count):
        result[..., index::new_count] = (word >> (new_bits * index)) & ((1 << new_bits) - 1)
    return result


def pack_int32(codes: Array, order: Sequence[int] = AWQ_ORDER) -> Array:
    """Pack 4-bit codes into int32, nibble i holding column `order[i]` of each eight."""
    return pack_bits(_reorder(codes, order), 4).view(np.int32)


def unpack_int32(packed: Array, order: Sequence[int] = AWQ_ORDER) -> Array:
    """The inverse of `pack_int32`."""
    nibbles = unpack_bits(np.ascontiguousarray(packed).view(np.uint8), 4)
    return _reorder(nibbles, np.argsort(order).tolist())


def _reorder(codes: Array, order: Sequence[int]) -> Array:
    result = np.empty(codes.shape, np.uint8)
    for place, source in enumerate(order):
        result[..., place::8] = codes[..., source::8]
    return result
