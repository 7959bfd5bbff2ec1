"""Ways to misread a block format, as hypotheses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from conformance.formats import (
    FLOAT16,
    MX_FORMATS,
    Array,
    BlockFormat,
    IntFormat,
    Packing,
    load,
    pack_bits,
    store,
    unpack_bits,
)
from conformance.op import Hypothesis, Problem
from conformance.op.signature import Operand


def packings(packed: Array, bits: int) -> Iterator[tuple[str, Array]]:
    """Wrong orders of the codes in a row of bytes. Each undoes itself."""
    if bits == 4:
        yield "nibbles swapped", (packed << 4) | (packed >> 4)
    if bits == 6:
        codes = unpack_bits(packed, bits).reshape(len(packed), -1, 4)
        yield "each four codes are in reverse order", pack_bits(codes[..., ::-1].reshape(len(packed), -1), bits)


def lookalikes(fmt: BlockFormat) -> list[str]:
    """The other MX formats whose codes are as wide."""
    return [name for name, other in MX_FORMATS.items() if other is not fmt.element and other.bits == fmt.element.bits]


def global_scale(problem: Problem) -> Iterator[Hypothesis]:
    given = problem.arguments["global_scale"]
    yield Hypothesis("ignores global_scale", problem.changed(global_scale=np.ones_like(given)))
    yield Hypothesis("takes global_scale for its reciprocal", problem.changed(global_scale=1 / given))


def unsigned(problem: Problem, name: str) -> Iterator[Hypothesis]:
    if (problem.arguments[name] < 0).any():
        yield Hypothesis(f"drops the sign of {name}", problem.changed(**{name: np.abs(problem.arguments[name])}))


def layers(problem: Problem, operands: Sequence[Operand]) -> Iterator[Hypothesis]:
    """One mistake in reading all of these operands, which share a format."""
    fmt = operands[0].block_format

    def misread(cause: str, change: Callable[[Array], Array], *parts: str) -> Hypothesis:
        names = (operand.names[part] for operand in operands for part in parts)
        return Hypothesis(cause, problem.changed(**{name: change(problem.arguments[name]) for name in names}))

    def flushed(scales: Array) -> Array:
        return store(load(scales) * (np.abs(load(scales)) >= FLOAT16.min_normal), scales.dtype.name)

    def first_group(part: Array) -> Array:
        return np.broadcast_to(part.take([0], -2 if fmt.transposed else -1), part.shape)

    if (order := fmt.packing.order) and fmt.zero_point == fmt.packing and fmt.element.bits == 4:
        words = Packing(fmt.packing.word, order=order)

        def read_in(other: tuple[int, ...]) -> Callable[[Array], Array]:
            return lambda packed: words.pack(replace(words, order=other).unpack(packed, 4), 4)

        in_order, swapped = read_in(()), read_in(tuple(order[place ^ 1] for place in range(len(order))))
        yield misread(f"reads nibbles in plain order, not {fmt.name}'s", in_order, "codes", "zero_point")
        yield misread("reads the weights' nibbles in plain order", in_order, "codes")
        yield misread("reads the zero points' nibbles in plain order", in_order, "zero_point")
        yield misread("nibbles swapped", swapped, "codes", "zero_point")
        for name in (operand.zero_point for operand in operands if len(operands) > 1):
            zeros = {name: in_order(problem.arguments[name])}
            yield Hypothesis(f"reads the nibbles of {name} in plain order", problem.changed(**zeros))
    if fmt.packing.word == "uint8" and fmt.element.bits == 4:
        yield misread("nibbles swapped", lambda packed: (packed << 4) | (packed >> 4), "codes")
    if isinstance(fmt.element, IntFormat) and fmt.element.biased:
        bits = fmt.element.bits

        def signed(packed: Array) -> Array:
            return pack_bits(unpack_bits(packed, bits) ^ 1 << bits - 1, bits)

        yield misread("reads the codes in two's complement", signed, "codes")
    if fmt.offset:
        yield misread("ignores the offsets", np.zeros_like, "offset")
        yield misread("subtracts the offsets", np.negative, "offset")
    if fmt.global_scale:
        yield misread("ignores the global scale", np.ones_like, "global_scale")
        yield misread("takes the global scale for its reciprocal", np.reciprocal, "global_scale")
    if fmt.scale != "e8m0":
        yield misread("flushes subnormal scales to zero", flushed, "scale")
        yield misread("drops the sign of the scales", np.abs, "scale")
    if fmt.zero_point:
        yield misread("ignores the zero points", np.zeros_like, "zero_point")
        if fmt.zero_point.word and fmt.element.bits == 4:
            yield misread("takes 8 for every zero point", _eights, "zero_point")
        for step in (1, -1) if not fmt.zero_point.word and len(operands) == 1 else ():
            cause = f"takes each zero point for 1 {'more' if step > 0 else 'less'} than it is"
            yield misread(cause, partial(np.add, step), "zero_point")
        yield misread("uses the first group's zero points throughout", first_group, "zero_point")
    yield misread("uses the first group's scales throughout", first_group, "scale")


def _eights(packed: Array) -> Array:
    return np.full((*packed.shape, packed.itemsize), 0x88, np.uint8).view(packed.dtype)[..., 0]
