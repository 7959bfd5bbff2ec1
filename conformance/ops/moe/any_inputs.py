"""Input patterns for `moe`. A probe's activations lie on their format's grid or far from its boundaries."""

import numpy as np

from conformance.api import Numerics
from conformance.formats import E4M3FN, Array, Groups, Quantized, float_format, load, store
from conformance.formats.numbers import binade
from conformance.op import Arguments, Pattern, Rng
from conformance.ops import data
from conformance.ops.gating import LINEAR_GATE
from conformance.ops.moe import inputs
from conformance.ops.moe.any_signature import AnyMoeSignature
from conformance.ops.moe.inputs import Layers, selection
from conformance.ops.weights import generated

# Every format has this code, and 1, 2 and 3.
_GATE_CODE = 4


def _given_scale(p: AnyMoeSignature, rng: Rng, amax: float, *, exact: bool) -> Array:
    """For activations that reach about `amax`."""
    fmt = p.activation_format
    assert fmt is not None
    scale = (amax or 1.0) / fmt.element.max / (E4M3FN.max / 4 if fmt.global_scale else 1)
    return store([[2 * float(binade(scale)) if exact else scale * rng.uniform(0.9, 1.3)]], "float32")


def assemble(
    p: AnyMoeSignature,
    rng: Rng,
    x: Array,
    w13: Layers,
    w2: Layers,
    *,
    hidden: float,
    probe: bool = False,
    biases: tuple[float, float] = (1, 1),
) -> dict[str, Array]:
    """All tensor arguments. The hidden activations reach about `hidden`, and the two `biases` have these sizes."""
    arguments = inputs.assemble(p, rng, x, w13, w2, p.k if probe else None)
    if probe and p.weight_on_input:  # so that x stays on its grid
        arguments["topk_weights"] = np.ones_like(arguments["topk_weights"])
    for name, size in zip(("w13_bias", "w2_bias"), biases, strict=True) if p.bias else ():
        arguments[name] = store(size * rng.integers(-8, 9, p.input_tensors[name].shape(p.size_of)) / 8, p.dtype)
    if "x_scale" in p.input_tensors:
        arguments["x_scale"] = _given_scale(p, rng, np.abs(x).max(initial=0), exact=probe)
        arguments["hidden_scale"] = _given_scale(p, rng, hidden, exact=probe)
    return arguments


def _settled(p: AnyMoeSignature, arguments: dict[str, Array]) -> dict[str, Array]:
    """With `x` moved most of the way to its codes, so that none of them can flip."""
    if scaling := p.scalings(arguments)[0]:
        x = load(arguments["x"])
        arguments["x"] = store(0.3 * x + 0.7 * scaling.quantized(x, Numerics()), p.dtype)
    return arguments


def _random(p: AnyMoeSignature, rng: Rng, shape: tuple[int, int], deviation: float) -> Layers:
    """Each expert's scales have another size."""
    fmt = p.block_format
    size = deviation / generated.deviation(fmt)
    return lambda _: generated.random(fmt, rng, shape, size * rng.uniform(0.7, 1.4))


def _dense(p: AnyMoeSignature, rng: Rng, x: Array, gain: float) -> dict[str, Array]:
    """Gates and ups of about `gain` times the activations' size."""
    hidden = min(8 * gain**2, (p.limit or np.inf) ** 2 * 1.2)
    w13, w2 = _random(p, rng, (p.k, 2 * p.n), gain / np.sqrt(p.k)), _random(p, rng, (p.n, p.k), 1 / gain / np.sqrt(p.n))
    return _settled(p, inputs.with_every_expert(p, assemble(p, rng, x, w13, w2, hidden=hidden)))


def _normal(p: AnyMoeSignature, rng: Rng) -> Arguments:
    """As in vLLM's tests: everything is normal / 10."""
    x, fmt = rng.standard_normal((p.m, p.k)) / 10, p.block_format
    w13, w2 = (lambda _, shape=shape: generated.normal(fmt, rng, shape, 0.1) for shape in ((p.k, 2 * p.n), (p.n, p.k)))
    return assemble(p, rng, x, w13, w2, hidden=p.k / 1000 + (p.activation == "swiglu_oai") / 2, biases=(1 / 16, 1 / 64))


def _wide(p: AnyMoeSignature, rng: Rng) -> Arguments:
    """Gates of a few units, where the activation bends; rows of zeros and of other sizes; and weights over 1."""
    x = rng.standard_normal((p.m, p.k)) * np.exp2(rng.uniform(-1, 0.5, (p.m, 1)))
    x[4::9] = 0
    arguments = _dense(p, rng, x, 2)
    arguments["topk_weights"] = (arguments["topk_weights"] + 0.25) * np.resize(
        np.array([1, 2.5, 1], np.float32), (p.m, 1)
    )
    return arguments


def _steep(p: AnyMoeSignature, rng: Rng) -> Arguments:
    """Gates and ups that often pass any usual limit."""
    return _dense(p, rng, rng.standard_normal((p.m, p.k)), 8)


def _outliers(p: AnyMoeSignature, rng: Rng) -> Arguments:
    x = data.heavy_tailed(rng, (p.m, p.k))
    return _dense(p, rng, x / np.maximum(np.sqrt(np.square(x).mean(axis=1, keepdims=True)) / 2, 1), 1.5)


def _whole(p: AnyMoeSignature, rng: Rng, codes: Array, scale: float) -> Quantized:
    """`codes[in, out] * scale`, for codes from -4 to 4."""
    fmt = p.block_format
    zero_point = 8 * bool(fmt.zero_point)
    return generated.under_scales(fmt, rng, (codes + zero_point).T, np.asarray(scale), zero_point, exact=True)


def _peak(p: AnyMoeSignature) -> float:
    """From 1 to 2: as a block's greatest value, it is quantized exactly and under a scale that is a power of two."""
    scaling = p.scalings({})[0]
    return scaling.peak / float(binade(scaling.peak)) if scaling else 1.0


def _first_gemm(p: AnyMoeSignature, rng: Rng) -> Arguments:
    """Each output is one gate and one up weight."""
    x = data.one_hot((p.m, p.k), _peak(p) * data.signs(rng, p.m) * data.powers_of_two(rng, p.m, -1, 2))
    w13 = _random(p, rng, (p.k, 2 * p.n), 0.5)

    def w2(expert: int) -> Quantized:
        return _whole(p, rng, selection(p.k, p.n, expert * p.k).T, 0.25)

    return assemble(p, rng, x, w13, w2, hidden=32, probe=True, biases=(1, 0))


def _second_gemm(p: AnyMoeSignature, rng: Rng) -> Arguments:
    """One hidden activation is not zero, so each output is a weighted sum of single weights of W2.

    Every other token has one expert alone, whose weight its type holds: all is exact but the last rounding.
    """
    gating, size = p.gating, 1.0 if p.limit else LINEAR_GATE / _GATE_CODE
    code = 3 if _peak(p) == 1.5 else 2  # which keeps the hidden activation far from where its scale changes

    def w13(expert: int) -> Quantized:
        up = code * selection(p.k, p.n, p.n - p.k - expert // 2 * p.k) - gating.up_offset
        return _whole(p, rng, gating.joined(np.full(up.shape, _GATE_CODE), up), 1 / 2)

    x, w2 = data.one_hot((p.m, p.k), np.full(p.m, 2 * size)), _random(p, rng, (p.n, p.k), 1 / size**2)
    arguments = assemble(p, rng, x, w13, w2, hidden=_GATE_CODE * code * size**2, probe=True, biases=(0, 4))
    alone = arguments["topk_weights"][1::2]
    alone[...] = float_format(p.dtype).round(alone) * (np.arange(p.topk) == rng.integers(p.topk, size=(len(alone), 1)))
    return arguments


def _quantizers(p: AnyMoeSignature, rng: Rng) -> Arguments:
    """Each output is one activation that has been through both quantizers, in blocks that differ in size.

    The first column of x is the gate, which is linear there unless it is clamped.
    """
    fmt = p.activation_format
    groups = Groups((p.m, p.k), 1, fmt.block[1] if fmt else None)
    sizes = data.powers_of_two(rng, groups.scale_shape, -3, 0)
    sizes[:, 0] = 1
    x = data.signs(rng, groups.shape) * np.exp2(rng.uniform(-4, -0.3, groups.shape))
    x[:, :: groups.columns or p.k] = 1
    x *= groups.spread(sizes) * _peak(p) * LINEAR_GATE / _GATE_CODE

    def w13(expert: int) -> Quantized:
        gate, up = np.zeros((p.k, p.n)), selection(p.n, p.k, expert).T * rng.integers(1, 4, p.n)
        gate[0] = _GATE_CODE
        return _whole(p, rng, p.gating.joined(gate, up), 1)

    def w2(expert: int) -> Quantized:
        return _whole(p, rng, selection(p.k, p.n, expert * p.k).T, 1 / 16)

    hidden = 1.2 * p.limit**2 if p.limit else 2 * LINEAR_GATE**2
    return _settled(p, assemble(p, rng, x, w13, w2, hidden=hidden, probe=True, biases=(0, 0)))


PATTERNS = {
    "normal": Pattern(_normal, dense=True),
    "wide": Pattern(_wide, dense=True),
    "steep": Pattern(_steep, dense=True),
    "outliers": Pattern(_outliers, dense=True),
    "first_gemm": Pattern(_first_gemm),
    "second_gemm": Pattern(_second_gemm),
    "quantizers": Pattern(_quantizers),
}
