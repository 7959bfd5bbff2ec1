"""What attention over a paged cache shares: the placing of keys in pages, and what each query sees of them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from typing_extensions import TypeVar

from conformance.api import Numerics
from conformance.formats import FLOAT32, Array, float_format, store
from conformance.formats.numbers import binade
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rebatch, Rng
from conformance.ops import data
from conformance.ops.attention.family import Attention, misaligned_masks
from conformance.ops.attention.inputs import DENSE, OPERANDS, Batch, Operands
from conformance.ops.attention.paged_signature import PagedSignature
from conformance.references.numpy import paging
from conformance.references.numpy.attention import View

P = TypeVar("P", bound=PagedSignature, default=PagedSignature)
# A byte that makes a small, finite number of any type.
_FINITE = 0x42


def greatest_code(fmt: str) -> float:
    return 127.0 if fmt == "int8" else min(float_format(fmt).max, 448.0)


def encoded(values: Array, fmt: str) -> Array:
    values = np.clip(values, -greatest_code(fmt), greatest_code(fmt))
    return np.rint(values).astype(np.int8) if fmt == "int8" else store(values, fmt)


def filling_factor(values: Array, fmt: str) -> float:
    """The power of two that brings the values near the greatest code."""
    return float(binade(greatest_code(fmt) / (np.abs(values).max(initial=0) or 1.0)))


@dataclass(frozen=True)
class Placement:
    """Where generated keys lie. `slots` has an entry for each key of the `batch`, which holds the distinct ones."""

    p: PagedSignature
    batch: Batch
    table: Array
    slots: Array

    @classmethod
    def drawn(cls, p: PagedSignature, rng: Rng, greatest: float) -> "Placement":
        """The first page, which pads the table, is unused. So is the last, for a -1, unless it is to lie `far` off."""
        size, counts = p.page_size, [p.own_pages(keys) for keys in p.key_lengths]
        chosen = rng.choice(p.pages - 2, sum(counts), replace=False) + 1
        chosen[chosen == chosen.max(initial=0)] = p.pages - 2 + (p.layout == "far")
        table, slots = np.zeros((len(counts), p.width), np.int32), list[Array]()
        for row, own, keys in zip(table, np.split(chosen, np.cumsum(counts)[:-1]), p.key_lengths, strict=True):
            needed = math.ceil(keys / size)
            row[:needed] = own[_stretched(len(own), needed, p.last_pages)]
            slots.append(paging.slots_of(own, np.arange(keys - (needed - len(own)) * size), size))
        for row, context in zip(table[1:], p.contexts[1:], strict=True) if p.paging == "shared" else ():
            common = min(context, p.contexts[0]) // size
            row[:common] = table[0, :common]
        sizes = (p.heads, p.kv_heads, p.qk_size, p.v_size, greatest, vars(p).get("window"))
        return cls(p, Batch(p.query_lengths, tuple(map(len, slots)), *sizes), table, np.concatenate(slots))

    def cache(self, rows: Array) -> Array:
        """With poison wherever no key is."""
        whole = data.poison((self.p.slots, *rows.shape[1:]), rows.dtype)
        whole[self.slots] = rows
        return whole.reshape(self.p.pages, self.p.page_size, *rows.shape[1:])

    def arguments(self, rng: Rng, q: Array, factor: float | None, k_scale: float) -> dict[str, Any]:
        """All but the cache, whose keys are the generated ones times `k_scale`."""
        p = self.p
        q_scale = float(FLOAT32.round(rng.uniform(0.55, 0.8))) if p.has_fp8_queries else 1.0
        plain = p.softmax_scale or p.qk_size**-0.5
        return {
            "q": store(q, p.dtype, saturate=True),
            "block_table": self.table,
            "cu_seqlens": self.batch.cu_q,
            "seq_lens": np.array(p.key_lengths, np.int32),
            "softmax_scale": plain if factor is None else factor / (q_scale * k_scale),
            "q_scale": store([q_scale], "float32") if p.has_fp8_queries else None,
        }


def _stretched(distinct: int, needed: int, kept: int) -> Array:
    """The first page and the last `kept` stand once, and those between in runs."""
    if distinct == needed:
        return np.arange(needed)
    between = np.arange(needed - kept - 1) * (distinct - kept - 1) // (needed - kept - 1)
    return np.concatenate([[0], 1 + between, np.arange(distinct - kept, distinct)])


def patterns(build: Callable[[Any, Rng, Operands], Arguments]) -> dict[str, Pattern]:
    def pattern(name: str, operands: Operands) -> Pattern:
        plain = Pattern(partial(build, operands=operands), name in DENSE)  # type: ignore[call-arg]
        reason = "repeated pages go with a probe, since their errors are not independent"
        return plain.needing("paging", lambda p: p.paging != "repeated", reason) if plain.dense else plain

    return {name: pattern(name, operands) for name, operands in OPERANDS.items()}


class Paged(Attention[P]):
    """`pooled` names the arguments that may have an entry for each slot."""

    variant = "format"
    tokens = "contexts"
    effort = 3
    pooled: Sequence[str]
    relaxations = {**Attention.relaxations, "finite_unused_slots": (True,)}

    def keys_and_values(self, problem: Problem[P], at: tuple[Array, Array]) -> tuple[Array, Array]:
        """Those at these pages and offsets, as `[slots, kv_heads, size]`."""
        raise NotImplementedError

    def value_scales(self, problem: Problem[P], at: tuple[Array, Array]) -> Array | None:
        """Those of these slots, as `[slots, kv_heads]`, if each slot has its own."""
        return None

    def views(self, problem: Problem[P]) -> Iterator[View]:
        arguments, size = problem.arguments, problem.params.page_size
        if arguments.get("indices") is not None:
            sights = paging.through_indices(arguments["indices"], arguments["cu_seqlens"])
        else:
            batch = arguments["block_table"], arguments["cu_seqlens"], arguments["seq_lens"]
            sights = paging.through_table(*batch, size, arguments.get("window"), arguments.get("lookahead", 0))
        for rows, slots, counts in sights:
            at = np.divmod(slots, size)
            yield View(rows, *self.keys_and_values(problem, at), counts, v_scales=self.value_scales(problem, at))

    def logit_scale(self, problem: Problem[P]) -> float:
        q_scale = problem.arguments["q_scale"]
        return super().logit_scale(problem) * (1.0 if q_scale is None else q_scale.item())

    def posed(self, problem: Problem[P], numerics: Numerics) -> Problem[P]:
        def finite(pool: Array) -> Array:
            rows = pool.reshape(problem.params.slots, -1).view(np.uint8)
            is_poison = (rows == data.poison((1,), pool.dtype).view(np.uint8)[0]).all(axis=1, keepdims=True)
            return np.where(is_poison, np.uint8(_FINITE), rows).view(pool.dtype).reshape(pool.shape)

        if not numerics.finite_unused_slots:
            return problem
        pools = {name: pool for name in self.pooled if np.ndim(pool := problem.arguments[name]) > 2}
        return problem.once("finite", lambda: problem.changed(**{name: finite(pool) for name, pool in pools.items()}))

    def rebatched(self, problem: Problem[P], rng: Rng, size: int) -> Rebatch | None:
        """Whole sequences, with about `size` queries."""
        p, arguments = problem.params, problem.arguments
        chosen, bounds = rng.integers(0, len(p.contexts), max(size // p.queries, 1)), arguments["cu_seqlens"]
        rows = np.concatenate([np.arange(*bounds[i : i + 2]) for i in chosen])
        taken = {name: arguments[name][rows] for name in ("q", "indices") if arguments.get(name) is not None}
        taken |= {name: arguments[name][chosen] for name in ("block_table", "seq_lens")}
        taken["cu_seqlens"] = np.cumsum([0, *np.diff(bounds)[chosen]], dtype=np.int32)
        return Rebatch.of(problem, "s", rows, taken, **p.read_batch({**arguments, **taken}, self.pooled[0]))

    def hypotheses(self, problem: Problem[P], outputs: Outputs) -> Iterator[Hypothesis]:
        arguments, p = problem.arguments, problem.params
        for name in (name for name, tensor in p.input_tensors.items() if tensor.is_scale):
            yield Hypothesis(f"ignores {name}", problem.changed(**{name: np.ones_like(arguments[name])}))
            yield Hypothesis(f"applies {name} twice", problem.changed(**{name: arguments[name] ** 2}))
        yield from super().hypotheses(problem, outputs)
        if arguments.get("indices") is not None:
            return
        yield from (each for each in misaligned_masks(problem) if p.queries > 1 or "own key" in each.cause)
        table, lengths, queries = arguments["block_table"], arguments["seq_lens"], np.diff(arguments["cu_seqlens"])
        wrong: Mapping[str, dict[str, Any]] = {
            "aligns the mask top left, not bottom right": {"seq_lens": queries},
            "leaves out the last page if it is not full": {
                "seq_lens": np.maximum(lengths - lengths % p.page_size, queries)
            },
            "reads the rest of the last page": {"seq_lens": lengths + -lengths % p.page_size},
            "uses the first sequence's pages for all": {"block_table": table[:1].repeat(len(table), 0)},
            "holds page ids in 16 bits": {"block_table": table % (1 << 16)},
            **{
                f"attends to only the first {most} keys": {"seq_lens": lengths.clip(max=most)}
                for most in (1 << 15, 1 << 16)
            },
        }
        for cause, changes in wrong.items():
            if not all(np.array_equal(value, arguments[name]) for name, value in changes.items()):
                yield Hypothesis(cause, problem.changed(**changes))

    def labels(self, problem: Problem[P]) -> Mapping[str, Array]:
        lengths = problem.params.query_lengths
        return {"sequence": np.arange(len(lengths))[:, None] == np.repeat(np.arange(len(lengths)), lengths)}
