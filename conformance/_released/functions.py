"""Functions for one format or one op, whose work a block format or a signature now does."""

import numpy as np

from conformance.formats import Array, FloatFormat, Groups, IntFormat, pack_bits, unpack_bits
from conformance.formats.blocks import NVFP4, Quantized, microscaling
from conformance.formats.numbers import E4M3FN, INT4
from conformance.op.signature import Signature
from conformance.ops.matmul.model import RELAXATIONS
from conformance.references.numpy import mx, nvfp4
from conformance.references.numpy.blocks import assemble, decode

LOOSER = RELAXATIONS


def dequantize(q: Array, scale: Array, granularity: str, group_size: int | None = None) -> Array:
    return q * Groups.of(q.shape, granularity, group_size).spread(scale)


def pack_int4(codes: Array) -> Array:
    return pack_bits(INT4.encode((codes + 8) % 16 - 8), 4)


def unpack_int4(packed: Array, fmt: IntFormat) -> Array:
    return fmt.decode(unpack_bits(packed, 4)).astype(np.float64)


def mx_quant(x: Array, element: FloatFormat, rule: str) -> tuple[Array, Array]:
    scale = mx.scale_codes(mx.scale_exponent(mx.block_amax(x), element, rule))
    return assemble(microscaling("", element), x / mx.element_scales(scale)).codes, scale


def mx_dequant(packed: Array, scale: Array, element: FloatFormat) -> Array:
    return decode(microscaling("", element), Quantized(packed, scale))[0]


def nvfp4_quant(x: Array, global_scale: float) -> tuple[Array, Array]:
    scale = E4M3FN.round(nvfp4.block_scale(x, global_scale), saturate=True)
    divisor = NVFP4.groups(x.shape).spread(np.where(scale > 0, scale * global_scale, np.inf))
    return assemble(NVFP4, x / divisor).codes, scale


def nvfp4_dequant(packed: Array, scale: Array, global_scale: float) -> Array:
    return decode(NVFP4, Quantized(packed, scale))[0] * global_scale


def flops(op: str, p: Signature) -> int:
    return p.flops()
