"""Codes narrower than a byte, packed into bytes or words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conformance.formats.numbers import Array, in_pieces

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
# That order, as two exchanges of a word's bits: those under the mask, with those so many places above them.
_AWQ_EXCHANGES = ((0x00F000F0, 4), (0x0000FF00, 8))


@dataclass(frozen=True)
class Packing:
    """How a matrix's codes share words: as one little-endian stream, unless an `order` is given.

    Attributes:
        word: The stored dtype; None if each code is an element of its own dtype.
        axis: 1 if neighbouring columns share a word, and 0 if rows do.
        order: Field i of a word holds code `order[i]` of those that share it.
    """

    word: str | None = None
    axis: int = 1
    order: tuple[int, ...] = ()

    def ratio(self, bits: int) -> tuple[int, int]:
        """The fewest codes that fill whole words, and how many words they fill."""
        width = 8 * np.dtype(self.word).itemsize if self.word else bits
        return width // math.gcd(width, bits), bits // math.gcd(width, bits)

    def pack(self, codes: Array, bits: int) -> Array:
        along = codes if self.axis else codes.T
        if bits == 4 and self.order == AWQ_ORDER:
            words = _exchange_nibbles(pack_bits(along, 4), _AWQ_EXCHANGES).view(np.dtype(self.word))
        else:
            words = pack_bits(_reorder(along, self.order) if self.order else along, bits).view(np.dtype(self.word))
        return words if self.axis else words.T

    def unpack(self, words: Array, bits: int) -> Array:
        stream = np.ascontiguousarray(words if self.axis else words.T).view(np.uint8)
        if bits == 4 and self.order == AWQ_ORDER:
            along = unpack_bits(_exchange_nibbles(stream, _AWQ_EXCHANGES[::-1]), 4)
        else:
            along = unpack_bits(stream, bits)
            along = _reorder(along, np.argsort(self.order).tolist()) if self.order else along
        return along if self.axis else along.T


UNPACKED, BYTES = Packing(), Packing("uint8")


def pack_bits(codes: Array, bits: int) -> Array:
    """Pack the last axis into uint8 as one little-endian stream: the first code takes the lowest bits."""
    if bits == 4 and codes.dtype == np.uint8:
        pairs = np.ascontiguousarray(codes).view("<u2")
        return (pairs | (pairs >> 4)).astype(np.uint8)
    count, size = 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)
    return _regroup(codes, count, bits, size, 8)


def unpack_bits(packed: Array, bits: int) -> Array:
    """The inverse of `pack_bits`."""
    if bits == 4 and packed.dtype == np.uint8:
        pairs = packed.astype("<u2", order="C")
        pairs |= pairs << 4
        return np.bitwise_and(pairs, 0x0F0F, out=pairs).view(np.uint8)
    count, size = 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)
    return _regroup(packed, size, 8, count, bits)


def _regroup(fields: Array, count: int, bits: int, new_count: int, new_bits: int) -> Array:
    """Read each `count` fields of `bits` bits as `new_count` fields of `new_bits` bits."""
    wide = np.min_scalar_type((1 << count * bits) - 1)
    word = fields[..., ::count].astype(wide)
    for index in range(1, count):
        word |= fields[..., index::count].astype(wide) << (bits * index)
    result = np.empty((*word.shape[:-1], word.shape[-1] * new_count), np.uint8)
    for index in range(new_count):
        result[..., index::new_count] = (word >> (new_bits * index)) & ((1 << new_bits) - 1)
    return result


def pack_int32(codes: Array, order: Sequence[int] = AWQ_ORDER) -> Array:
    """Pack 4-bit codes into int32, nibble i holding column `order[i]` of each eight."""
    return Packing("int32", order=tuple(order)).pack(codes, 4)


def unpack_int32(packed: Array, order: Sequence[int] = AWQ_ORDER) -> Array:
    """The inverse of `pack_int32`."""
    return Packing("int32", order=tuple(order)).unpack(packed, 4)


def _exchange_nibbles(stream: Array, exchanges: Sequence[tuple[int, int]]) -> Array:
    def exchanged(words: Array) -> Array:
        for mask, distance in exchanges:
            words = words ^ (((words >> distance) ^ words) & mask) * (1 + (1 << distance))
        return words

    return in_pieces(exchanged, stream.view("<u4"), "<u4").view(np.uint8)


def _reorder(codes: Array, order: Sequence[int]) -> Array:
    result = np.empty(codes.shape, np.uint8)
    for place, source in enumerate(order):
        result[..., place :: len(order)] = codes[..., source :: len(order)]
    return result
