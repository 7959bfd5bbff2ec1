"""AWQ layers for tests: generated, read back as weights, and misread."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from conformance.bounds.sums import Weights
from conformance.formats import Array
from conformance.formats.dtypes import HALF_DTYPES, load, store
from conformance.formats.numbers import FLOAT16
from conformance.formats.packing import pack_int32, unpack_int32
from conformance.op.base import Hypothesis, Problem, Rng
from conformance.op.calls import Arguments
from conformance.op.params import Params, choice, count
from conformance.ops.common import data
from conformance.references.numpy import awq

DTYPE = choice("dtype", HALF_DTYPES, "float16")
GROUP_SIZE = count("group_size", 128, least=-1, label="g", claimable=True)


class Layer(NamedTuple):
    """One layer as it is stored or, with a leading axis, one for each expert."""

    weight: Array
    scales: Array
    zeros: Array

    @classmethod
    def of(cls, arguments: Arguments, names: Sequence[str]) -> "Layer":
        return cls(*(arguments[name] for name in names))

    def named(self, names: Sequence[str]) -> dict[str, Array]:
        return dict(zip(names, self, strict=True))

    def expert(self, index: int) -> "Layer":
        return Layer(*(part[index] for part in self))

    def weights(self, excess: int = 0) -> Weights:
        """The decoded `W[out,in]`, with the zero points' share. Those are read as `excess` more than they are."""
        scales = load(self.scales)
        offset = np.repeat(unpack_int32(self.zeros) * scales, len(self.weight) // len(scales), axis=0)
        shift = excess and excess * np.repeat(scales, len(self.weight) // len(scales), axis=0)
        return Weights((awq.dequantize(self.weight, scales, self.zeros) - shift).T, (offset + shift).T)


def objections(p: Params, inputs: Sequence[str], outputs: Sequence[str]) -> Iterator[tuple[str, str]]:
    """`inputs` and `outputs` name the parameters that are some layer's widths."""
    if p.group_size == 0:
        yield "group_size", "group_size is -1 for one group, or else at least 1"
    for name in inputs:
        if p.group_size > 0 and (getattr(p, name) or 0) % p.group_size:
            yield name, f"{name} = {getattr(p, name)} is no multiple of the group size {p.group_size}"
    for name in outputs:
        if (getattr(p, name) or 0) % 8:
            yield name, f"{name} = {getattr(p, name)} is no multiple of 8, the columns in one int32"


def stacked(experts: int, make: Callable[[int], Layer]) -> Layer:
    return Layer(*map(np.stack, zip(*map(make, range(experts)), strict=True)))


def quantized(p: Params, w: Array) -> Layer:
    weight, scales, zeros = awq.quantize(w, p.group_size)
    return Layer(weight, store(scales, p.dtype), zeros)


def normal(p: Params, rng: Rng, shape: tuple[int, int], deviation: float) -> Layer:
    return quantized(p, rng.standard_normal(shape, np.float32) * np.float32(deviation))


def _groups(p: Params, shape: tuple[int, ...]) -> tuple[int, int]:
    return (1 if p.group_size == -1 else shape[0] // p.group_size), shape[1]


def random(p: Params, rng: Rng, shape: tuple[int, int], size: float, *, exact: bool = False) -> Layer:
    """Any codes and zero points, with weights of about `size`.

    Scales are powers of two in all columns if `exact`, and otherwise in every other one. In every fifth column they
    are negative, as quantizers that use the full range of codes write them.
    """
    groups = _groups(p, shape)
    inexact = np.where((np.arange(shape[1]) % 2 == 1) & (not exact), rng.uniform(1, 2, groups), 1.0)
    scales = size / 8 * data.powers_of_two(rng, groups, -1, 1) * inexact
    scales[:, 4::5] *= -1
    weight, zeros = (rng.integers(-(2**31), 2**31, (rows, shape[1] // 8), np.int32) for rows in (shape[0], groups[0]))
    return Layer(weight, store(scales, p.dtype), zeros)


def plain(p: Params, codes: Array, scale: Array | float) -> Layer:
    """`codes * scale` with zero points of 0, for matrices that select or repeat."""
    groups = _groups(p, codes.shape)
    zeros = pack_int32(np.zeros(groups, np.uint8))
    return Layer(pack_int32(codes.astype(np.uint8)), store(np.broadcast_to(scale, groups), p.dtype), zeros)


def hypotheses(problem: Problem, layers: Sequence[Sequence[str]]) -> Iterator[Hypothesis]:
    """Ways to misread the layers whose arguments have these names."""

    def misread(cause: str, change: Callable[[Layer], Layer]) -> Hypothesis:
        changed = [change(Layer.of(problem.arguments, names)).named(names) for names in layers]
        return Hypothesis(cause, problem.changed(**{name: part for layer in changed for name, part in layer.items()}))

    def in_order(packed: Array) -> Array:
        return pack_int32(unpack_int32(packed, range(8)))

    def swapped(packed: Array) -> Array:
        return pack_int32(unpack_int32(packed, (2, 0, 6, 4, 3, 1, 7, 5)))

    def flushed(scales: Array) -> Array:
        return store(load(scales) * (np.abs(load(scales)) >= FLOAT16.min_normal), scales.dtype.name)

    def first_group(part: Array) -> Array:
        return np.broadcast_to(part[..., :1, :], part.shape)

    yield misread(
        "reads nibbles in plain order, not AWQ's", lambda w: Layer(in_order(w.weight), w.scales, in_order(w.zeros))
    )
    yield misread("reads the weights' nibbles in plain order", lambda w: w._replace(weight=in_order(w.weight)))
    yield misread("reads the zero points' nibbles in plain order", lambda w: w._replace(zeros=in_order(w.zeros)))
    yield misread("nibbles swapped", lambda w: Layer(swapped(w.weight), w.scales, swapped(w.zeros)))
    for names in layers if len(layers) > 1 else ():
        zeros = {names[2]: in_order(problem.arguments[names[2]])}
        yield Hypothesis(f"reads the nibbles of {names[2]} in plain order", problem.changed(**zeros))
    yield misread("flushes subnormal scales to zero", lambda w: w._replace(scales=flushed(w.scales)))
    yield misread("drops the sign of the scales", lambda w: w._replace(scales=np.abs(w.scales)))
    yield misread("ignores the zero points", lambda w: w._replace(zeros=np.zeros_like(w.zeros)))
    yield misread("takes 8 for every zero point", lambda w: w._replace(zeros=np.full_like(w.zeros, -0x77777778)))
    yield misread("uses the first group's zero points throughout", lambda w: w._replace(zeros=first_group(w.zeros)))
    yield misread("uses the first group's scales throughout", lambda w: w._replace(scales=first_group(w.scales)))
