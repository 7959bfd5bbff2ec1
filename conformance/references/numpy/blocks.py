"""Any block format, decoded and quantized."""

import numpy as np

from conformance.formats import Array, BlockFormat, FloatFormat, Format, IntFormat, NumberFormat, Quantized, load, store
from conformance.formats.gguf import BlockType
from conformance.formats.mx import decode_e8m0
from conformance.formats.numbers import in_pieces
from conformance.formats.packing import Packing
from conformance.references import gguf
from conformance.references.numpy import fp8, integer, mx, nvfp4

# A range of integer codes is taken to be at least this wide, where its scale has only 16 bits.
_LEAST_RANGE = 1e-5


def decode(fmt: Format, parts: Quantized) -> tuple[Array, Array | None]:
    """The matrix `[rows, columns]` and, where it has zero points or offsets, what they take off each element."""
    if isinstance(fmt, BlockType):
        return gguf.decode(parts.codes, fmt.name), gguf.zero_point_share(parts.codes, fmt)
    codes = code_values(fmt, parts.codes)
    if parts.scale is None:
        return np.asarray(codes, np.float64), None
    groups, (scale, share, offset) = fmt.groups(codes.shape), block_factors(fmt, parts)
    return groups.decoded(codes, scale, share), None if offset is None else groups.spread(offset)


def block_factors(fmt: BlockFormat, parts: Quantized) -> tuple[Array, Array | None, Array | None]:
    """For each block: its scale, what is taken off `code * scale`, and that or else the bias of its codes."""
    scale = block_scales(fmt, parts)
    if parts.zero_point is None and parts.offset is None:
        return scale, None, -fmt.element.min * scale if getattr(fmt.element, "biased", False) else None
    share = np.zeros(scale.shape) if parts.offset is None else -load(fmt.oriented(parts.offset))
    if parts.zero_point is not None and fmt.zero_point is not None:
        share = share + _unpacked(fmt, fmt.zero_point, parts.zero_point) * scale
    return scale, share, share


def decode_with_offsets(fmt: BlockFormat, parts: Quantized, stored_as: str) -> tuple[Array, Array]:
    """As `(code - middle) * scale + offset`, where the offset stands for the zero point and is rounded."""
    assert fmt.zero_point is not None and parts.zero_point is not None
    codes, scale, middle = (
        code_values(fmt, parts.codes),
        block_scales(fmt, parts),
        (fmt.element.min + fmt.element.max + 1) / 2,
    )
    groups = fmt.groups(codes.shape)
    offset = groups.spread(load(store((middle - _unpacked(fmt, fmt.zero_point, parts.zero_point)) * scale, stored_as)))
    return (codes - middle) * groups.spread(scale) + offset, -offset


def code_values(fmt: BlockFormat, codes: Array) -> Array:
    """What each stored code stands for under a scale of 1, as `[rows, columns]`. Integers stay integers."""
    return _unpacked(fmt, fmt.packing, codes)


def element_scales(fmt: BlockFormat, parts: Quantized) -> Array:
    """Each element's scale."""
    return fmt.groups(code_values(fmt, parts.codes).shape).spread(block_scales(fmt, parts))


def _unpacked(fmt: BlockFormat, packing: Packing, stored: Array) -> Array:
    if packing.word is None:
        return fmt.oriented(stored) if stored.dtype == np.int8 else load(fmt.oriented(stored))
    return fmt.element.decode(packing.unpack(fmt.oriented(stored), fmt.element.bits))


def block_scales(fmt: BlockFormat, parts: Quantized) -> Array:
    """Each block's scale, times the global one."""
    assert parts.scale is not None
    scale = fmt.oriented(decode_e8m0(parts.scale) if fmt.scale == "e8m0" else load(parts.scale))
    return scale if parts.global_scale is None else scale * load(parts.global_scale).item()


def assemble(
    fmt: BlockFormat,
    codes: Array,
    scale: Array | float = 1.0,
    zero_point: Array | float = 0,
    offset: Array | float = 0.0,
    global_scale: float = 1.0,
) -> Quantized:
    """Store the values of `codes[rows, columns]`, and those of each block. What the format lacks is left out."""
    shape = fmt.groups(codes.shape).scale_shape

    return Quantized(
        _packed(fmt, fmt.packing, codes, fmt.element.name),
        block_values(fmt, np.broadcast_to(scale, shape)) if fmt.scale else None,
        _packed(fmt, fmt.zero_point, np.broadcast_to(zero_point, shape), "int32") if fmt.zero_point else None,
        block_values(fmt, np.broadcast_to(offset, shape)) if fmt.offset else None,
        np.full((1, 1), global_scale, np.float32) if fmt.global_scale else None,
    )


def block_values(fmt: BlockFormat, values: Array) -> Array:
    """One value for each block, stored as the format's scales are."""
    stored = np.ascontiguousarray(fmt.oriented(values))
    return mx.scale_codes(np.rint(np.log2(np.abs(stored)))) if fmt.scale == "e8m0" else store(stored, str(fmt.scale))


def _packed(fmt: BlockFormat, packing: Packing, values: Array, unpacked_dtype: str) -> Array:
    if packing.word is not None:
        stored = packing.pack(fmt.element.encode(values, saturate=True), fmt.element.bits)
    elif isinstance(fmt.element, FloatFormat):
        stored = store(values, unpacked_dtype, saturate=fmt.scale is not None)
    else:
        stored = in_pieces(lambda piece: fmt.element.round(piece).astype(unpacked_dtype), values, unpacked_dtype)
    return np.ascontiguousarray(fmt.oriented(stored))


def quantize(fmt: Format, x: Array) -> Quantized:
    """`x[rows, columns]` under the scales that the format's usual quantizer takes."""
    if isinstance(fmt, BlockType):
        return Quantized(gguf.encode(x, fmt.name))
    groups, element = fmt.groups(x.shape), fmt.element
    if fmt.scale == "e8m0" and isinstance(element, FloatFormat):
        scale = decode_e8m0(mx.scale_codes(mx.scale_exponent(groups.amax(x), element, "even")))
        return assemble(fmt, x / groups.spread(scale), scale)
    if fmt.global_scale:
        whole = nvfp4.usual_global_scale(fmt, x)
        scale = load(store(nvfp4.block_scale(x, whole, fmt), str(fmt.scale), saturate=True))
        return assemble(fmt, x / groups.spread(np.where(scale > 0, scale * whole, np.inf)), scale, global_scale=whole)
    if fmt.offset:
        return _with_offsets(fmt, element, x)
    if isinstance(element, IntFormat):
        least = 0.0 if fmt.scale == "float32" else _LEAST_RANGE
        return assemble(fmt, *integer.quantize(x, groups, element, asymmetric=bool(fmt.zero_point), least_range=least))
    return assemble(fmt, *fp8.fp8_quant(x, element, groups))


def _with_offsets(fmt: BlockFormat, element: NumberFormat, x: Array) -> Quantized:
    groups = fmt.groups(x.shape)
    low = groups.reduce(x, np.minimum)
    scale = np.maximum(groups.reduce(x) - low, _LEAST_RANGE) / (element.max - element.min)
    offset = low - element.min * scale
    return assemble(fmt, (x - groups.spread(offset)) / groups.spread(scale), scale, offset=offset)
