"""`paged_attention`: decode, draft tokens and chunks of prefill, over keys and values in FP8 or int8."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.formats import Array, load, store
from conformance.op import Arguments, Hypothesis, Outputs, Problem, Rng
from conformance.op.signature import Extent, Tensor, Tensors, axis, choice, count, flag, number
from conformance.ops import served
from conformance.ops.attention.family import interleaved_heads
from conformance.ops.attention.inputs import Operands, sink_logits
from conformance.ops.attention.paged import Paged, Placement, encoded, filling_factor, greatest_code, patterns
from conformance.ops.attention.paged_signature import PagedSignature


class PagedAttentionSignature(PagedSignature):
    """`group` query heads share each of the `kv_heads`."""

    format: str = choice(("e4m3fn", "e4m3fnuz", "e5m2", "int8"), "e4m3fn")
    granularity: str = choice(("tensor", "head", "token"), "tensor")
    window: int | None = count(claimable=True, exclusive=True, tries=(33, 128, 1))
    sinks: bool | None = flag()
    soft_cap: float | None = number(claimable=True, exclusive=True, tries=(30.0,))
    kv_heads: int = axis(2, label="kv", most=32)
    group: int = count(2, label="g", claimable=True, argument=False, guessed=False, tries=(1, 5, 8, 20))
    head_size: int = axis(64, label="d", most=256)

    switches = {"q_scale": "dtype"}
    aliases = {**PagedSignature.aliases, "heads": "heads"}

    @property
    def heads(self) -> int | None:  # type: ignore[override]
        return self.kv_heads and self.kv_heads * self.group

    @property
    def qk_size(self) -> int:  # type: ignore[override]
        return self.head_size

    v_size = qk_size

    def inputs(self) -> Tensors:
        heads, dtype = (
            Extent("kv_heads", times=self.group),
            "int8" if self.format == "int8" else f"float8_{self.format}",
        )
        cache = Tensor(dtype, "pages", "page_size", "kv_heads", "head_size")
        slots = ("pages", "page_size") * (self.granularity == "token")
        scale = Tensor("float32", *slots, 1 if self.granularity == "tensor" else "kv_heads", is_scale=True)
        return {
            "q": Tensor(self.dtype, "s", heads, "head_size"),
            "k_cache": cache,
            "v_cache": cache,
            "k_scale": scale,
            "v_scale": scale,
            **self.batch_inputs(),
            "sinks": Tensor("float32", heads, is_added=True) if self.sinks else None,
        }

    def outputs(self) -> Tensors:
        heads = Extent("kv_heads", times=self.group)
        lse = Tensor("float32", "s", heads) if self.return_lse else None
        return {"output": Tensor(self.out_dtype, "s", heads, "head_size"), "lse": lse}

    def independent(self) -> dict[str, int]:
        return {"kv_heads": 2}

    def read(self, arguments: Arguments) -> Mapping[str, Any]:
        _, _, kv_heads, head_size = arguments["k_cache"].shape
        sizes = {"kv_heads": kv_heads, "head_size": head_size, "group": max(arguments["q"].shape[1] // kv_heads, 1)}
        return {**self.read_batch(arguments, "k_cache"), **sizes}


def _build(p: PagedAttentionSignature, rng: Rng, operands: Operands) -> Arguments:
    """On a probe the keys' scales differ by powers of two, which keeps logits multiples of ln 2."""
    placement = Placement.drawn(p, rng, greatest_code(p.format))
    q, k, v, factor = operands(placement.batch, rng)
    shape = {"tensor": (1,), "head": (p.kv_heads,), "token": k.shape[:2]}[p.granularity]
    turns = np.arange(math.prod(shape)).reshape(shape)
    k_scale, k_fill = float(np.float32(rng.uniform(1.3, 1.9))), 1.0 if factor else filling_factor(k, p.format)
    k_steps = np.exp2(turns % 2 if p.granularity != "token" else rng.integers(0, 2, shape))
    k_steps = k_steps if factor else k_steps**0.5 * rng.uniform(0.6, 0.9, shape)
    v_fill = filling_factor(v, p.format)
    scales = {
        "k_scale": k_scale * k_steps / k_fill,
        "v_scale": rng.uniform(0.3, 0.45, shape) * (1 + turns % 3 / 2) / v_fill,
    }
    stored = {name: store(scale, "float32") for name, scale in scales.items()}
    return {
        **placement.arguments(rng, q, factor, k_scale),
        **{name: placement.cache(scale) if p.granularity == "token" else scale for name, scale in stored.items()},
        "k_cache": placement.cache(encoded(k * k_fill, p.format)),
        "v_cache": placement.cache(encoded(v * v_fill, p.format)),
        "sinks": sink_logits(rng, p.kv_heads * p.group) if p.sinks else None,
    }


_Problem = Problem[PagedAttentionSignature]


class PagedAttention(Paged[PagedAttentionSignature]):
    name = "paged_attention"
    since = 2
    signature = PagedAttentionSignature
    patterns = patterns(_build)
    laid_out = ("q", "k_cache", "v_cache")
    pooled = ("k_cache", "v_cache", "k_scale", "v_scale")
    linear_in = "v_scale"

    def served(self) -> Sequence[Mapping[str, int]]:
        shards = ((model, count, model.local_kv_heads(count)) for model, count in served.shards())
        return [
            {"kv_heads": kv_heads, "group": model.heads // count // kv_heads, "head_size": model.head_size}
            for model, count, kv_heads in shards
            if not model.projections
        ]

    def keys_and_values(self, problem: _Problem, at: tuple[Array, Array]) -> tuple[Array, Array]:
        def values(name: str) -> Array:
            scale = problem.arguments[f"{name}_scale"]
            factors = load(scale[at] if scale.ndim > 1 else scale)[..., None]
            return np.asarray(load(problem.arguments[f"{name}_cache"][at]) * factors)

        return values("k"), values("v")

    def value_scales(self, problem: _Problem, at: tuple[Array, Array]) -> Array | None:
        scale = problem.arguments["v_scale"]
        return load(scale[at]) if scale.ndim > 1 else None

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        p, k_scale, v_scale = problem.params, problem.arguments["k_scale"], problem.arguments["v_scale"]
        yield Hypothesis("swaps k_scale and v_scale", problem.changed(k_scale=v_scale, v_scale=k_scale))
        yield Hypothesis("uses k_scale for v_scale", problem.changed(v_scale=k_scale))
        yield Hypothesis("ignores both scales", problem.changed(k_scale=k_scale**0, v_scale=v_scale**0))
        for names in (("k_scale",), ("v_scale",), ("k_scale", "v_scale")) if k_scale.shape[-1] > 1 else ():
            first = {name: problem.arguments[name][..., :1].repeat(p.kv_heads, -1) for name in names}
            yield Hypothesis(f"uses the first head's {' and '.join(names)} for all", problem.changed(**first))
        if p.window:
            yield Hypothesis("ignores window", problem.changed(window=None))
            for step, words in ((1, "one key too long"), (-1, "one key too short"))[: 1 + (p.window > 1)]:
                yield Hypothesis(f"the window is {words}", problem.changed(window=p.window + step))
        yield from interleaved_heads(problem, outputs, p.kv_heads)
        yield from super().hypotheses(problem, outputs)


OPS = [PagedAttention()]
