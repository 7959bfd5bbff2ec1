"""`gguf_attention`: ggml's `flash_attn_ext`, over keys and values in GGUF blocks, under a mask."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from conformance.formats import BLOCK_TYPES, Array, Quantized, load, store
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rng
from conformance.op.signature import DTYPE, Extent, Signature, Tensor, Tensors, axis, choice, count, flag, number
from conformance.op.signature.operand import stored_parts
from conformance.ops.attention.family import Attention, interleaved_heads
from conformance.ops.attention.inputs import DENSE, OPERANDS, Batch, Operands, sink_logits
from conformance.ops.attention.paged_attention import PagedAttention
from conformance.references.numpy import blocks
from conformance.references.numpy.attention import TILE_ROWS, View

_QTYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
_GREATEST = 224.0


class GgufAttentionSignature(Signature):
    k_qtype: str = choice(_QTYPES, "Q8_0")
    v_qtype: str = choice(_QTYPES, "Q8_0")
    sinks: bool | None = flag()
    soft_cap: float | None = number(claimable=True, exclusive=True, tries=(30.0,))
    dtype: str = DTYPE
    m: int = axis(3, least=0)
    keys: int = axis(128)
    kv_heads: int = axis(2, label="kv", most=32)
    group: int = count(2, label="g", claimable=True, argument=False, guessed=False, tries=(1, 5, 8))
    head_size: int = axis(64, label="d", most=256)
    softmax_scale: float | None = number(tries=(0.1147,))

    def inputs(self) -> Tensors:
        heads = Extent("kv_heads", times=self.group)
        caches = {
            name: stored_parts(BLOCK_TYPES[qtype], "kv_heads", "head_size", "keys")["codes"]
            for name, qtype in (("k", self.k_qtype), ("v", self.v_qtype))
        }
        return {
            "q": Tensor(self.dtype, "m", heads, "head_size"),
            **caches,
            "mask": Tensor("float16", "m", "keys"),
            "softmax_scale": float,
            "sinks": Tensor("float32", heads, is_added=True) if self.sinks else None,
        }

    def outputs(self) -> Tensors:
        return {"output": self.inputs()["q"]}

    def flops(self) -> int:
        return 4 * self.m * self.keys * self.kv_heads * self.group * self.head_size

    def independent(self) -> dict[str, int]:
        return {"kv_heads": 2}

    def read(self, arguments: Arguments) -> Mapping[str, Any]:
        (m, heads, head_size), (keys, kv_heads, _) = arguments["q"].shape, arguments["k"].shape
        return {"m": m, "keys": keys, "kv_heads": kv_heads, "group": max(heads // kv_heads, 1), "head_size": head_size}


def _build(p: GgufAttentionSignature, rng: Rng, operands: Operands, *, dense: bool) -> Arguments:
    """The mask is causal, and may hide stale keys at the end. On dense data it also has holes, and finite values."""
    used = p.keys - p.keys // 5 * (p.m % 2 == 1)
    first = min(p.m, used)
    queries = [first] * (p.m // max(first, 1)) + [p.m % max(first, 1)]
    batch = Batch((first,), (used,), p.kv_heads * p.group, p.kv_heads, p.head_size, p.head_size, _GREATEST)
    q, k, v, factor = operands(batch, rng)
    rows = np.concatenate([np.arange(first - count, first) for count in queries])
    mask = np.where(np.arange(p.keys) <= batch.last_key[rows, None], 0.0, -np.inf)
    if dense:
        holes = (rng.random(mask.shape) < 0.2) | (np.arange(p.keys) < used // 2) & (np.arange(p.m)[:, None] % 3 == 1)
        mask = np.where(
            holes & (np.arange(p.keys) != batch.last_key[rows, None]), -np.inf, mask - rng.random(mask.shape)
        )

    def stored(values: Array, qtype: str) -> Array:
        stale = 100 * rng.standard_normal((p.keys - used, *values.shape[1:]))
        whole = np.concatenate([values.clip(-_GREATEST, _GREATEST), stale]).reshape(-1, p.head_size)
        return blocks.quantize(BLOCK_TYPES[qtype], whole).codes.reshape(p.keys, p.kv_heads, -1)

    return {
        "q": store(q[rows], p.dtype),
        "k": stored(k, p.k_qtype),
        "v": stored(v, p.v_qtype),
        "mask": store(mask, "float16"),
        "softmax_scale": factor or p.softmax_scale or p.head_size**-0.5,
        "sinks": sink_logits(rng, p.kv_heads * p.group) if p.sinks else None,
    }


_Problem = Problem[GgufAttentionSignature]


class GgufAttention(Attention[GgufAttentionSignature]):
    name = "gguf_attention"
    since = 2
    signature = GgufAttentionSignature
    patterns = {
        name: Pattern(partial(_build, operands=operands, dense=name in DENSE), name in DENSE)
        for name, operands in OPERANDS.items()
    }
    variant = "k_qtype"
    effort = 5
    relaxations = {
        "probabilities": ("float16", "bfloat16"),
        "intermediates": ("float16", "bfloat16"),
        "activation_block": (32,),
    }

    def served(self) -> Sequence[Mapping[str, int]]:
        return [{**layer, "keys": 1024} for layer in PagedAttention().served()]

    def views(self, problem: _Problem) -> Iterator[View]:
        p, mask = problem.params, problem.values("mask")

        def decoded(name: str, qtype: str) -> tuple[Array, Array]:
            stored = problem.arguments[name]
            values, offsets = blocks.decode(BLOCK_TYPES[qtype], Quantized(stored.reshape(-1, stored.shape[2])))
            shape = (*stored.shape[:2], p.head_size)
            return values.reshape(shape), np.zeros(shape) if offsets is None else offsets.reshape(shape)

        (k, k_offsets), (v, v_offsets) = decoded("k", p.k_qtype), decoded("v", p.v_qtype)
        for rows in (slice(first, min(first + TILE_ROWS, p.m)) for first in range(0, p.m, TILE_ROWS)):
            seen = mask[rows] > -np.inf
            keys = seen.any(axis=0)
            added, offsets = np.where(seen, mask[rows], 0.0)[:, keys], (k_offsets[keys], v_offsets[keys])
            yield View(rows, k[keys], v[keys], seen[:, keys], added, offsets=offsets)

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        mask = load(problem.arguments["mask"])
        wrong = {
            "ignores the mask": np.zeros_like(mask),
            "ignores the mask's finite values": np.where(mask > -np.inf, 0.0, mask),
            "scales the mask as it does the logits": mask * problem.arguments["softmax_scale"],
            "uses the first query's mask for all": mask[:1].repeat(len(mask), 0),
        }
        for cause, changed in wrong.items():
            yield Hypothesis(cause, problem.changed(mask=store(changed, "float16")))
        yield from interleaved_heads(problem, outputs, problem.params.kv_heads)
        yield from super().hypotheses(problem, outputs)


OPS = [GgufAttention()]
