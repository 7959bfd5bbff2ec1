"""Input patterns for a mixture of experts. In a probe one GEMM only selects, so that the other shows its weights."""

from collections.abc import Callable

import numpy as np

from conformance.formats import Array, Quantized, float_format, store
from conformance.op import Arguments, Pattern, Rng
from conformance.ops import data
from conformance.ops.gating import LINEAR_GATE
from conformance.ops.huge import huge
from conformance.ops.matmul import activations
from conformance.ops.moe import routing
from conformance.ops.moe.signature import MoeSignature
from conformance.ops.weights.generated import normal, plain, random, stacked

# Makes each expert's.
Layers = Callable[[int], Quantized]


def assemble(
    p: MoeSignature, rng: Rng, x: Array, w13: Layers, w2: Layers, period: int | None = None
) -> dict[str, Array]:
    """All tensor arguments."""
    arguments = {
        "x": store(x, p.dtype),
        **p.w13.named(stacked(p.experts, w13)),
        **p.w2.named(stacked(p.experts, w2)),
    }
    arguments["topk_weights"], arguments["topk_ids"] = routing.route(p, rng, p.all_experts, period)
    if p.expert_map:
        # The first and the last are here, so that an id of -1 finds one of them if it is clamped or wraps.
        places = [p.all_experts - 1, 0, *1 + rng.permutation(p.all_experts - 2)][: p.experts]
        arguments["expert_map"] = np.full(p.all_experts, -1, np.int32)
        arguments["expert_map"][places] = np.arange(p.experts)
    return arguments


def _normal(p: MoeSignature, rng: Rng) -> Arguments:
    """As in vLLM's tests: everything is normal / 10."""
    x = rng.standard_normal((p.m, p.k)) / 10
    return assemble(
        p,
        rng,
        x,
        lambda _: normal(p.block_format, rng, (p.k, 2 * p.n), 0.1),
        lambda _: normal(p.block_format, rng, (p.n, p.k), 0.1),
    )


def _random(p: MoeSignature, rng: Rng, x: Array, gain: float) -> dict[str, Array]:
    """Any codes and zero points, with gates about `gain` times as large as the activations."""
    first, second = (2.0 ** -np.round(np.log2(width) / 2) for width in (p.k, p.n))
    arguments = assemble(
        p,
        rng,
        x,
        lambda _: random(p.block_format, rng, (p.k, 2 * p.n), gain * first),
        lambda _: random(p.block_format, rng, (p.n, p.k), second / max(gain, 1)),
    )
    return with_every_expert(p, arguments)


def with_every_expert(p: MoeSignature, arguments: dict[str, Array]) -> dict[str, Array]:
    if p.experts > 8 and not (p.routing or p.expert_map):  # chance would leave some out: take all, the last first
        arguments["topk_ids"] = np.resize(np.arange(p.experts, dtype=np.int32)[::-1], (p.m, p.topk))
    return arguments


def _wide(p: MoeSignature, rng: Rng) -> Arguments:
    """Gates of a few units, where SiLU bends; rows of zeros; and weights over 1, as a routed scaling factor gives."""
    x = rng.standard_normal((p.m, p.k))
    x[4::9] = 0
    arguments = _random(p, rng, x, 2)
    arguments["topk_weights"][1::3] *= 2.5
    return arguments


def _outliers(p: MoeSignature, rng: Rng) -> Arguments:
    x = data.heavy_tailed(rng, (p.m, p.k))
    return _random(p, rng, x / np.maximum(np.sqrt(np.square(x).mean(axis=1, keepdims=True)) / 3, 1), 1)


def _faint(p: MoeSignature, rng: Rng) -> Arguments:
    """Scales that are subnormal in float16, which large activations bring out."""
    x, gain = rng.standard_normal((p.m, p.k)), 2.0 ** (np.round(np.log2(p.k) / 2) - 13)
    return _random(p, rng, x / gain, gain)


def _beyond_float16(p: MoeSignature, rng: Rng) -> Arguments:
    """Activations and results that bfloat16 holds and float16 does not."""
    return _random(p, rng, 1024 * rng.standard_normal((p.m, p.k)), 1)


def _absorbing(p: MoeSignature, rng: Rng) -> Arguments:
    """In the longer of the two sums, each block after the first adds under half a unit of a 16-bit running sum."""
    terms = activations.absorbing(1, max(p.n, p.k), 2.0**-9 if p.dtype == "bfloat16" else 2.0**-12)
    if p.k >= p.n:
        x, w13 = terms.repeat(p.m, axis=0), plain(p.block_format, np.ones((p.k, 2 * p.n)), 1)
        w2 = plain(p.block_format, selection(p.k, p.n, 0).T, 2.0**-8)
    else:
        scales = np.concatenate([np.full(p.n, LINEAR_GATE), terms[0]])
        x, w13 = data.one_hot((p.m, p.k), np.ones(p.m)), plain(p.block_format, np.ones((p.k, 2 * p.n)), scales)
        w2 = plain(p.block_format, np.ones((p.n, p.k)), 1)
    return assemble(p, rng, x, lambda _: w13, lambda _: w2)


def selection(rows: int, columns: int, shift: int) -> Array:
    """Row i has a 1 in one column."""
    return np.arange(columns) == (np.arange(rows)[:, None] + shift) % columns


def _first_gemm(p: MoeSignature, rng: Rng) -> Arguments:
    """Each output is one gate and one up weight. In every fourth token the gates pass ±100."""
    steep = np.arange(p.m) % 4 == 3
    x = data.one_hot((p.m, p.k), data.signs(rng, p.m) * np.where(steep, 32.0, data.powers_of_two(rng, p.m, -1, 1)))
    return assemble(
        p,
        rng,
        x,
        lambda _: random(p.block_format, rng, (p.k, 2 * p.n), 1),
        lambda expert: plain(p.block_format, selection(p.k, p.n, expert * p.k).T, 0.25),
        period=p.k,
    )


def _linear(p: MoeSignature, up: Array) -> Quantized:
    """A first GEMM that gives a one-hot token of 1 the gate `LINEAR_GATE`, and its row of `up` as the activation."""
    scales = np.repeat([LINEAR_GATE / 8, 1 / LINEAR_GATE], p.n)
    return plain(p.block_format, np.concatenate([np.full((p.k, p.n), 8), up], axis=1), scales)


def _second_gemm(p: MoeSignature, rng: Rng) -> Arguments:
    """Each output is a weighted sum of single weights of W2.

    Every other token has one expert alone, whose weight its type holds: all is exact but the last rounding.
    """
    arguments = assemble(
        p,
        rng,
        data.one_hot((p.m, p.k), np.ones(p.m)),
        lambda expert: _linear(p, selection(p.k, p.n, p.n - p.k - expert // 2 * p.k)),
        lambda _: random(p.block_format, rng, (p.n, p.k), 1),
        period=p.k,
    )
    alone = arguments["topk_weights"][1::2]
    alone[1::4] /= 1024
    alone[...] = float_format(p.dtype).round(alone) * (np.arange(p.topk) == rng.integers(p.topk, size=(len(alone), 1)))
    return arguments


def _cancelling(p: MoeSignature, rng: Rng) -> list[Arguments]:
    """In each GEMM in turn, sums pass 65504 in the first half and come back in the second."""

    def repeated(rows: int, columns: int) -> Array:
        return np.tile(rng.integers(8, 16, (rows // 2, columns)), (2, 1))

    half = np.zeros((p.m, p.k // 2))
    half[:, np.linspace(0, p.k // 2 - 2, 4).astype(int)] = 2.0**14
    x = np.concatenate([half, -half], axis=1)
    x[:, -1] = 2
    first = assemble(
        p,
        rng,
        x,
        lambda _: plain(p.block_format, repeated(p.k, 2 * p.n), 1 / 8),
        lambda expert: plain(p.block_format, selection(p.k, p.n, expert).T, 2.0**-12),
    )
    activation = np.zeros(p.n // 2)
    activation[np.linspace(0, p.n // 2 - 1, 4).astype(int)] = 1
    scales = np.repeat([LINEAR_GATE / 8, 2.0**14 / LINEAR_GATE], p.n)
    codes = np.tile(np.concatenate([np.full(p.n, 8), activation, activation]), (p.k, 1))
    w13 = plain(p.block_format, codes, scales, negated=np.arange(2 * p.n) >= p.n + p.n // 2)
    x = data.one_hot((p.m, p.k), np.ones(p.m))
    return [first, assemble(p, rng, x, lambda _: w13, lambda _: plain(p.block_format, repeated(p.n, p.k), 1 / 8))]


PATTERNS = {
    "normal": Pattern(_normal, dense=True),
    "wide": Pattern(_wide, dense=True),
    "outliers": Pattern(_outliers, dense=True),
    "first_gemm": Pattern(_first_gemm),
    "second_gemm": Pattern(_second_gemm),
    "cancelling": Pattern(_cancelling),
    "absorbing": Pattern(_absorbing),
    "faint": Pattern(_faint, dense=True),
    "beyond_float16": Pattern(_beyond_float16, dense=True).needing(
        "dtype", lambda p: p.dtype != "float16", "the input beyond_float16 needs bfloat16"
    ),
    "huge": huge(Pattern(_wide, dense=True), "m"),
}
