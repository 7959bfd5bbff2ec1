"""`mla_decode`: all heads attend to one paged cache of latent rows, or to the rows that `indices` name."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.formats import Array, latent_rows, load, store
from conformance.formats.latent_rows import DEEPSEEK, LATENT, ROPE, TILE
from conformance.formats.numbers import binade
from conformance.op import Arguments, Hypothesis, Outputs, Problem, Rng
from conformance.op.signature import Tensor, Tensors, axis, count
from conformance.ops import served
from conformance.ops.attention.inputs import Operands
from conformance.ops.attention.paged import Paged, Placement, encoded, filling_factor, greatest_code, patterns
from conformance.ops.attention.paged_signature import PagedSignature
from conformance.ops.quantize.mla_cache import LatentCache
from conformance.references.numpy import paging


class MlaDecodeSignature(LatentCache, PagedSignature):
    topk: int | None = count(label="top", claimable=True, argument=False, exclusive=True, tries=(128, 37))
    heads: int = axis(2, label="h", most=131)
    kv_heads, qk_size, v_size = 1, LATENT + ROPE, LATENT

    switches = {"q_scale": "dtype", "indices": "topk", "scale": "format"}

    def inputs(self) -> Tensors:
        indices = Tensor("int32", "s", "topk", indexes="slots") if self.topk else None
        q = Tensor(self.dtype, "s", "heads", self.qk_size)
        return {"q": q, **self.cache_inputs(), **self.batch_inputs(), "indices": indices}

    def outputs(self) -> Tensors:
        lse = Tensor("float32", "s", "heads") if self.return_lse else None
        return {"output": Tensor(self.out_dtype, "s", "heads", LATENT), "lse": lse}

    def independent(self) -> dict[str, int]:
        return {"heads": 2}

    def read(self, arguments: Arguments) -> Mapping[str, Any]:
        return {**self.read_batch(arguments, "cache"), "heads": arguments["q"].shape[1]}


def _deepseek_rows(rng: Rng, rows: Array, *, exact: bool) -> Array:
    """Tiles' scales differ. If `exact` they are powers of two, and the rows keep their values."""
    tiles = rows[:, :LATENT].reshape(len(rows), LATENT // TILE, TILE)
    amax = np.abs(tiles).max(axis=2)
    scales = np.where(amax > 0, amax, 1.0) / greatest_code("e4m3fn")
    scales = (
        binade(scales) * np.exp2(rng.integers(1, 4, amax.shape)) if exact else scales * rng.uniform(1, 3, amax.shape)
    )
    codes = encoded(tiles / scales[..., None], "e4m3fn").reshape(len(rows), LATENT)
    return latent_rows.joined(codes, store(scales, "float32"), store(rows[:, LATENT:], "bfloat16"))


def _indices(p: MlaDecodeSignature, rng: Rng, table: Array) -> Array:
    """A query's own key and others that it may see. -1 pads the end or, in every other row, stands anywhere."""
    assert p.topk
    indices, sequences = np.full((p.s or 0, p.topk), -1, np.int32), np.repeat(range(len(table)), p.query_lengths)
    ends = np.array(p.key_lengths) - np.cumsum(p.query_lengths)
    for row, sequence in enumerate(sequences):
        own = row + ends[sequence]
        others = rng.choice(own, min(own, p.topk - 1 - p.topk // 3 * (row % 3 == 1)), replace=False)
        chosen = paging.slots_of(table[sequence], rng.permutation(np.append(others, own)), p.page_size)
        indices[row, rng.permutation(p.topk)[: len(chosen)] if row % 2 else slice(len(chosen))] = chosen
    indices[4::7] = -1
    return indices


def _build(p: MlaDecodeSignature, rng: Rng, operands: Operands) -> Arguments:
    """A row is key and value at once: it has the key's channels where some query looks, and else the value's."""
    fmt = "e4m3fn" if p.format == DEEPSEEK else p.format
    placement = Placement.drawn(p, rng, greatest_code(fmt))
    q, k, v, factor = operands(placement.batch, rng)
    rows, scale = k[:, 0].copy(), 1.0
    rows[:, :LATENT] = np.where(q[..., :LATENT].any(axis=(0, 1)), rows[:, :LATENT], v[:, 0])
    if p.format == DEEPSEEK:
        parts = {"cache": placement.cache(_deepseek_rows(rng, rows, exact=factor is not None))}
    else:
        scale, fill = float(np.float32(rng.uniform(0.6, 0.9))), 1.0 if factor else filling_factor(rows, fmt)
        parts = {"cache": placement.cache(encoded(rows * fill, fmt)), "scale": store([scale / fill], "float32")}
    indices = _indices(p, rng, placement.table) if p.topk else None
    return {**placement.arguments(rng, q, factor, scale), **parts, "indices": indices}


_Problem = Problem[MlaDecodeSignature]


class MlaDecode(Paged[MlaDecodeSignature]):
    name = "mla_decode"
    since = 2
    signature = MlaDecodeSignature
    patterns = patterns(_build)
    laid_out = ("q", "cache")
    pooled = ("cache",)

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{"heads": model.heads // count} for model, count in served.shards() if model.projections]

    def keys_and_values(self, problem: _Problem, at: tuple[Array, Array]) -> tuple[Array, Array]:
        stored = problem.arguments["cache"][at]
        if problem.params.format == DEEPSEEK:
            codes, scales, rope = map(load, latent_rows.parts(stored))
            scales = scales[:, problem.arguments.get("tiles", slice(None))]
            rows = np.concatenate([codes * scales.repeat(TILE, axis=1), rope], axis=1)
        else:
            rows = load(stored) * problem.values("scale")
        return rows[:, None], rows[:, None, :LATENT] * problem.arguments.get("v_factor", 1.0)

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        if (scale := problem.arguments["scale"]) is None:
            yield Hypothesis("uses the first tile's scale for all", problem.changed(tiles=[0] * (LATENT // TILE)))
            yield Hypothesis("takes the tiles' scales in reverse order", problem.changed(tiles=slice(None, None, -1)))
        else:
            yield Hypothesis("applies scale to the keys alone", problem.changed(v_factor=1 / scale.item()))
            values_alone = problem.changed(scale=np.ones_like(scale), v_factor=scale.item())
            yield Hypothesis("applies scale to the values alone", values_alone)
        if (indices := problem.arguments["indices"]) is not None:
            cut = np.where(np.logical_or.accumulate(indices < 0, axis=1), -1, indices)
            yield Hypothesis("stops at the first -1 in indices", problem.changed(indices=cut))
            yield Hypothesis("takes -1 in indices for a slot", problem.changed(indices=indices.clip(0)))
            yield Hypothesis("ignores indices", problem.changed(indices=None))
        yield from super().hypotheses(problem, outputs)


OPS = [MlaDecode()]
