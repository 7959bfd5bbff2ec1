"""Generated GGUF blocks: random codes, signs and sub-scales under scales of our choosing."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from conformance.errors import InputError
from conformance.files.tensors import Stored
from conformance.formats import BLOCK_TYPES, E8M0_BIAS, Array, BlockType, unpack_bits
from conformance.formats.numbers import E4M3FN, FLOAT16, binade
from conformance.op import Arguments, Hypothesis, Problem, Rng
from conformance.ops import data
from conformance.ops.weights.formats import Gguf
from conformance.references.gguf import decode, encode


def random_blocks(kind: BlockType, rng: Rng, n: int, k: int) -> Array:
    """Random bytes `[n, blocks, size]`, whose scales are yet to be set."""
    blocks = rng.integers(0, 256, (n, k // kind.weights, kind.size), dtype=np.uint8)
    if kind.name == "Q8_0":  # no quantizer writes -128, and sign tricks in dot products rely on that
        blocks[blocks == 0x80] = 0x81
    if kind.name == "TQ2_0":  # likewise the fourth code of a ternary type
        blocks &= ~((blocks >> 1) & 0x55)
    return blocks


def with_scales(kind: BlockType, blocks: Array, scales: Array) -> Array:
    """`blocks` as rows of bytes, with the nearest storable `scales[n, blocks, fields]` written in."""
    blocks = blocks.copy()
    scales = np.broadcast_to(scales, (*blocks.shape[:2], len(kind.scales)))
    for start, scale in zip(kind.scales, np.moveaxis(scales, -1, 0), strict=True):
        if kind.scale_type == "e8m0":
            blocks[..., start] = np.clip(np.frexp(np.maximum(np.abs(scale), 1e-60))[1] - 1 + E8M0_BIAS, 0, 254)
        elif kind.scale_type == "ue4m3":
            blocks[..., start] = E4M3FN.encode(np.abs(scale), saturate=True)
        elif kind.scale_type == "float16":
            blocks[..., start : start + 2] = FLOAT16.encode(scale, saturate=True)[..., None].view(np.uint8)
        else:
            nibbles = (FLOAT16.encode(scale, saturate=True)[..., None] >> np.arange(0, 16, 4)) & 15
            top_bytes = blocks[..., start + 1 : start + 8 : 2]
            top_bytes[...] = (top_bytes & 15) | (nibbles << 4)
    return blocks.reshape(len(blocks), blocks.shape[1] * kind.size)


@cache
def unit_scale(kind: BlockType) -> float:
    """The power of two under which random blocks decode to weights of about 1."""
    sample = with_scales(kind, random_blocks(kind, np.random.default_rng(0), 64, 256), np.ones(1))
    return float(1 / binade(np.sqrt(np.square(decode(sample, kind.name)).mean())))


def scale_shape(kind: BlockType, n: int, k: int) -> tuple[int, int, int]:
    return n, k // kind.weights, len(kind.scales)


def generate(p: Gguf, rng: Rng, *, size: float = 1.0, exact: bool = False) -> Array:
    """Blocks whose weights are about `size`, under scales of either sign: powers of two if `exact`."""
    kind = p.block_format
    shape = scale_shape(kind, p.n, p.k)
    factors = data.powers_of_two(rng, shape, -1, 0) if exact else rng.uniform(0.4, 1.1, shape)
    scales = size * unit_scale(kind) * factors * data.signs(rng, shape)
    return with_scales(kind, random_blocks(kind, rng, p.n, p.k), scales)


def from_tensor(p: Gguf, tensor: Stored) -> Array:
    """A real tensor as blocks: its own if it has them, or else quantized to the case's type."""
    p.qtype = p.qtype or tensor.qtype or ""
    if p.qtype not in BLOCK_TYPES:
        raise InputError(f"tensor {tensor.name!r} is not in a GGUF block type; give a qtype to quantize it to")
    kind, weights = p.block_format, data.real_matrix(p, tensor, "n", "k")
    if tensor.qtype == p.qtype:
        return np.array(tensor.array.reshape(-1, tensor.array.shape[-1])[: p.n, : p.k // kind.weights * kind.size])
    return encode(weights, p.qtype)


def flushed(arguments: Arguments) -> Array:
    """The blocks with zero for each subnormal scale."""
    rows, kind = arguments["blocks"], BLOCK_TYPES[arguments["qtype"]]
    blocks = kind.split(rows)
    for start in kind.scales if kind.scale_type == "float16" else ():
        blocks[..., start : start + 2] *= (blocks[..., start + 1 : start + 2] & 0x7C) != 0
    if kind.scale_type == "e8m0":  # the code 0 stands for 2^-127
        blocks[..., 1:] *= blocks[..., :1] != 0
    return blocks.reshape(rows.shape)


def unscaled(problem: Problem) -> Array:
    """What the blocks decode to with 1 for d and no minimum: each code's value times its sub-scale."""
    kind = BLOCK_TYPES[problem.arguments["qtype"]]
    ones = np.array([1.0, 0.0] if kind.has_minimum else [1.0])
    return decode(with_scales(kind, kind.split(problem.arguments["blocks"]), ones), kind.name)


def hypotheses(problem: Problem) -> Iterator[Hypothesis]:
    """Ways to misread a block."""
    rows, kind = problem.arguments["blocks"], BLOCK_TYPES[problem.arguments["qtype"]]

    def misread(cause: str, blocks: Array) -> Hypothesis:
        return Hypothesis(cause, problem.changed(blocks=blocks.reshape(rows.shape)))

    if kind.name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"):
        blocks = kind.split(rows)
        nibbles = blocks[..., -kind.weights // 2 :]
        nibbles[...] = (nibbles << 4) | (nibbles >> 4)
        yield misread("nibbles swapped", blocks)
    if kind.name in ("Q4_0", "Q4_1", "IQ4_NL", "MXFP4"):
        blocks = kind.split(rows)
        codes = unpack_bits(blocks[..., -16:], 4)
        blocks[..., -16:] = codes[..., :16] | codes[..., 16:] << 4
        yield misread("reads the nibbles interleaved, not all low ones first", blocks)
    if kind.scale_type != "float16":
        return
    unsigned = kind.split(rows)
    for start in kind.scales:
        unsigned[..., start + 1] &= 0x7F
    yield misread("drops the sign of the block's scale", unsigned)
    yield misread("flushes subnormal block scales to zero", flushed(problem.arguments))
    if kind.has_minimum:
        dropped, negated, start = kind.split(rows), kind.split(rows), kind.scales[1]
        dropped[..., start : start + 2] = 0
        negated[..., start + 1] ^= 0x80
        yield misread("drops the block's minimum", dropped)
        yield misread("gives the block's minimum the wrong sign", negated)
