"""What the signatures of attention over a paged cache share."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from conformance.formats import FLOAT_DTYPES, HALF_DTYPES
from conformance.op import Arguments
from conformance.op.signature import Extent, Objections, Signature, Tensor, Tensors
from conformance.op.signature.params import axis, choice, count, flag, number, sequence_lengths

# A `repeated` context has about this many distinct keys.
_DISTINCT_KEYS, _LEAST_PAGES = 1024, 8


class PagedSignature(Signature):
    """A sequence has its `contexts` cached keys, and one more for each of its queries.

    Attributes:
        queries: For each sequence; or, if `mixed`, in turn this many, one, half as many, and none.
        paging: Pages are always shuffled. Sequences may also begin on `shared` ones, or have few `repeated` ones.
        spare: How many pages no sequence uses.
        seen: What a user's own tensors have in place of the generated query lengths, pages and width of the table.
    """

    format: str
    dtype: str = choice((*HALF_DTYPES, "float8_e4m3fn", "float8_e4m3fnuz"), "bfloat16", argument=False)
    out_dtype: str = choice(FLOAT_DTYPES, "bfloat16", label="to_")
    page_size: int = count(16, label="page", claimable=True, argument=False, guessed=False, tries=(64, 1, 48, 192))
    queries: int = count(1, label="q", claimable=True, argument=False, guessed=False, tries=(2, 4, 9))
    mixed: bool | None = flag(claimable=True, argument=False, exclusive=True)
    contexts: tuple[int, ...] = sequence_lengths((0, 16, 77), label="c", from_source=True)
    paging: str | None = choice(("shared", "repeated"), None, claimable=False)
    spare: int = axis(3, least=2, most=66000)
    softmax_scale: float | None = number(tries=(0.1147,))
    return_lse: bool | None = flag(claimable=True)
    seen: tuple[tuple[int, ...], int, int] | None = None
    heads: int
    kv_heads: int
    qk_size: int
    v_size: int

    aliases = {name: name for name in ("s", "batch", "max_keys")}

    @property
    def query_lengths(self) -> tuple[int, ...]:
        if self.seen:
            return self.seen[0]
        turns = (self.queries, 1, max(self.queries // 2, 1), 0) if self.mixed else (self.queries,)
        return tuple(turns[place % len(turns)] for place in range(len(self.contexts or ())))

    @property
    def key_lengths(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.contexts or (), self.query_lengths, strict=False)))

    @property
    def s(self) -> int | None:
        return sum(self.query_lengths) if self.contexts else None

    @property
    def batch(self) -> int | None:
        return len(self.contexts) if self.contexts else None

    @property
    def max_keys(self) -> int | None:
        return max(self.key_lengths) if self.contexts else None

    @property
    def last_pages(self) -> int:
        """The most that a sequence's queries lie on."""
        return math.ceil(self.queries / self.page_size) + 1

    def own_pages(self, keys: int) -> int:
        """How many distinct pages hold a sequence."""
        most = max(_DISTINCT_KEYS // self.page_size, _LEAST_PAGES) + self.last_pages
        return min(math.ceil(keys / self.page_size), most if self.paging == "repeated" else keys)

    @property
    def pages(self) -> int:
        return self.seen[1] if self.seen else sum(map(self.own_pages, self.key_lengths)) + (self.spare or 0)

    @property
    def slots(self) -> int:
        return self.pages * self.page_size

    @property
    def width(self) -> int:
        return self.seen[2] if self.seen else math.ceil((self.max_keys or 0) / self.page_size) + 1

    @property
    def capacity(self) -> int:
        return self.width * self.page_size

    @property
    def has_fp8_queries(self) -> bool:
        return self.dtype not in HALF_DTYPES

    def batch_inputs(self) -> Tensors:
        return {
            "block_table": Tensor("int32", "batch", "width", indexes="pages"),
            "cu_seqlens": Tensor("int32", Extent("batch", plus=1), splits="s"),
            "seq_lens": Tensor("int32", "batch", splits="capacity"),
            "softmax_scale": float,
            "q_scale": Tensor("float32", 1, is_scale=True) if self.has_fp8_queries else None,
        }

    def rules(self) -> Objections:
        if self.contexts == ():
            yield "contexts", "a batch has at least one sequence"
        if self.has_fp8_queries and self.dtype != f"float8_{self.format}":
            yield "dtype", "FP8 queries are in the cache's format"
        if self.seen and min(self.contexts) < 0:
            yield "contexts", "seq_lens counts a sequence's queries too, so it is at least their number"

    def costed(self) -> Self:
        return self.changed(spare=(self.spare or 0) // 192)

    def flops(self) -> int:
        most = vars(self).get("window") or vars(self).get("topk") or math.inf
        pairs = zip(self.query_lengths, self.key_lengths, strict=True)
        return 2 * (self.qk_size + self.v_size) * self.heads * int(sum(n * min(keys, most) for n, keys in pairs))

    def read_batch(self, arguments: Arguments, cache: str) -> Mapping[str, Any]:
        lengths, (pages, page_size) = np.diff(arguments["cu_seqlens"]), arguments[cache].shape[:2]
        return {
            "seen": (tuple(lengths.tolist()), pages, arguments["block_table"].shape[1]),
            "contexts": tuple((arguments["seq_lens"] - lengths).tolist()),
            "queries": int(lengths.max(initial=1)),
            "mixed": len(set(lengths)) > 1 or None,
            "page_size": page_size,
            "spare": self.fields["spare"].default,
        }
