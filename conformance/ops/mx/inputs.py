"""Values for the MX quantizers, beyond those that every quantizer gets."""

from collections.abc import Iterator

import numpy as np

from conformance.formats import Array, FloatFormat
from conformance.formats.dtypes import float_format
from conformance.formats.mx import BLOCK, MX_FORMATS
from conformance.op.base import Rng
from conformance.op.params import Params, choice
from conformance.ops.common import data
from conformance.ops.common.quantizer_inputs import Sample, Target

FORMAT = choice("format", MX_FORMATS, "mxfp4")

# The sizes by which Quark's tests in vLLM scale one group after another.
_GROUP_SIZES = (2.3, 0.03, 7.3, 0.1, 0.004, 17.3, 1e4, 1e-4)


def whole_blocks(p: Params, block: int = BLOCK) -> Iterator[tuple[str, str]]:
    if p.k and p.k % block:
        yield (
            "k",
            f"k = {p.k} is no multiple of the block of {block}; the nearest is {max(round(p.k / block), 1) * block}",
        )


def scaled_groups_values(shape: tuple[int, ...], rng: Rng) -> Array:
    return rng.uniform(-1, 1, shape) * np.resize(np.repeat(_GROUP_SIZES, BLOCK), shape[1])


def scaled_groups(target: Target, rng: Rng) -> list[Sample]:
    return [(scaled_groups_values(target.shape, rng), None)]


def scale_edges(target: Target, rng: Rng) -> list[Sample]:
    """Maxima on, under and over each point where some rule changes the exponent, across the input's whole range."""
    element, fmt = target.element, float_format(target.dtype)
    assert isinstance(element, FloatFormat)
    least, most = 1 - fmt.bias, fmt.max_exponent
    exponents = np.unique([least, least + 3, *range(least + 8, most, 1 + (most - least) // 16), 0, 2, most - 1, most])
    # Where the scale itself is near the end of E8M0's range, or is subnormal in float32.
    exponents = np.union1d(exponents, np.clip(element.max_exponent + np.arange(-129, -124), least, most))
    edges = np.outer(np.exp2(exponents), [1, 2 - element.unit, element.max / 2.0**element.max_exponent]).ravel()
    clear = edges[edges > 2.0**-100]  # nearer to underflow, float32 cannot divide a neighbour exactly enough
    maxima = np.concatenate([edges, clear + fmt.ulp(clear), clear - fmt.ulp(clear * (1 - fmt.unit)), [fmt.max]])
    samples: list[Sample] = []
    for amax in data.tiled(rng.permutation(maxima), target.groups.scale_shape):
        # In half of the blocks the maximum stands a binade or more over the rest, so that no lane can be left out.
        blocks = rng.uniform(-1, 1, (amax.size, BLOCK)) * rng.choice([1, 0.25], (amax.size, 1))
        blocks[np.arange(amax.size), -np.arange(amax.size) % BLOCK] = data.signs(rng, amax.size)
        samples.append(((blocks * amax.reshape(-1, 1)).reshape(target.shape), None))
    return samples
