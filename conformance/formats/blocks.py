"""Block formats as values. `references.numpy.blocks` decodes and quantizes any of them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from conformance.formats.gguf import BlockType
from conformance.formats.groups import Groups, block_of
from conformance.formats.mx import BLOCK, MX_FORMATS
from conformance.formats.numbers import E2M1, NF4, UINT4, Array, IntFormat, NumberFormat
from conformance.formats.packing import AWQ_ORDER, BYTES, UNPACKED, Packing


@dataclass(frozen=True)
class BlockFormat:
    """A matrix `[rows, columns]` as `(code - zero_point) * scale * global_scale + offset`.

    Attributes:
        block: The rows and the columns that share a scale; None spans the whole axis.
        scale: The scales' dtype, or `e8m0`; None if there are none.
        zero_point: How each block's zero point is stored, if it has one. Unpacked ones are int32.
        offset: Each block has an offset, of the scales' dtype.
        global_scale: One float32 scale stands over those of the blocks.
        ragged: The last block along an axis may be partial.
        transposed: Every part is stored as `[columns, rows]`.
    """

    name: str
    element: NumberFormat
    block: tuple[int | None, int | None] = (None, None)
    scale: str | None = "float32"
    packing: Packing = UNPACKED
    zero_point: Packing | None = None
    offset: bool = False
    global_scale: bool = False
    ragged: bool = False
    transposed: bool = False

    def groups(self, shape: tuple[int, ...]) -> Groups:
        """The blocks of a matrix `[rows, columns]`."""
        return Groups(shape, *self.block)

    def oriented(self, matrix: Array) -> Array:
        """From `[rows, columns]` to the stored order, or back."""
        return matrix.T if self.transposed else matrix


Format: TypeAlias = BlockFormat | BlockType


class Quantized(NamedTuple):
    """The stored parts of one matrix. GGUF's blocks are all in `codes`."""

    codes: Array
    scale: Array | None = None
    zero_point: Array | None = None
    offset: Array | None = None
    global_scale: Array | None = None


def scaled(
    element: NumberFormat, granularity: str, group_size: int | None = None, *, asymmetric: bool = False
) -> BlockFormat:
    """8-bit codes under float32 scales: by `tensor`, `token` (or `channel`), `group` or square `block`."""
    zero_point = UNPACKED if asymmetric else None
    return BlockFormat(element.name, element, block_of(granularity, group_size), zero_point=zero_point, ragged=True)


def int4(element: NumberFormat, group_size: int) -> BlockFormat:
    """Two codes a byte. Unsigned ones have a zero point."""
    zero_point = UNPACKED if element.min == 0 else None
    return BlockFormat(element.name, element, (1, group_size), packing=BYTES, zero_point=zero_point)


def awq(group_size: int, dtype: str) -> BlockFormat:
    """A `group_size` of -1 is one group."""
    words, block = Packing("int32", axis=0, order=AWQ_ORDER), (1, None if group_size == -1 else group_size)
    return BlockFormat("AWQ", UINT4, block, dtype, words, zero_point=words, transposed=True)


def microscaling(name: str, element: NumberFormat) -> BlockFormat:
    return BlockFormat(name, element, (1, BLOCK), "e8m0", BYTES)


NVFP4 = BlockFormat("nvfp4", E2M1, (1, 16), "float8_e4m3fn", BYTES, global_scale=True)


def _weight_formats() -> dict[str, BlockFormat]:
    formats = []
    for bits in range(2, 9):
        half, unsigned = 1 << bits - 1, IntFormat(f"uint{bits}", 0, (1 << bits) - 1)
        biased = IntFormat(f"uint{bits}b{half}", -half, half - 1, biased=True)
        formats.append(BlockFormat(biased.name, biased, packing=BYTES))
        formats.append(BlockFormat(unsigned.name, unsigned, packing=BYTES, zero_point=UNPACKED))
        formats.append(BlockFormat(f"affine{bits}", unsigned, packing=BYTES, offset=True))
    formats.append(BlockFormat(NF4.name, NF4, packing=Packing("uint8", order=(1, 0))))
    return {fmt.name: fmt for fmt in formats}


# Those whose groups may have any length.
GROUPED_FORMATS = _weight_formats()


def grouped(name: str, group_size: int | None, dtype: str) -> BlockFormat:
    """Without a `group_size` a row is one group. The scales of integers are of the type `dtype`."""
    fmt = GROUPED_FORMATS[name]
    return replace(
        fmt, block=(1, group_size), scale=dtype if isinstance(fmt.element, IntFormat) else fmt.scale, ragged=True
    )


# The formats that a parameter can name. An extension's `FORMATS` are added.
FORMATS = {NVFP4.name: NVFP4} | {name: microscaling(name, element) for name, element in MX_FORMATS.items()}
