"""The signature of causal attention over a ragged batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from conformance.formats import FLOAT_DTYPES, HALF_DTYPES
from conformance.op import Arguments
from conformance.op.signature import Extent, Objections, Signature, Tensor, Tensors
from conformance.op.signature.params import axis, choice, flag, number, sequence_lengths

AXES = ("token", "head", "column")
DESCALES = ("q_scale", "k_scale", "v_scale")
SAMPLE_HEADS = 2


class PrefillSignature(Signature):
    """An op gives the head sizes, as constants or as axes."""

    dtype: str = choice((*HALF_DTYPES, "float8_e4m3fn", "float8_e4m3fnuz"), "bfloat16", argument=False)
    out_dtype: str = choice(FLOAT_DTYPES, "bfloat16", label="to_")
    heads: int = axis(2, label="h", most=131)
    lengths: tuple[int, ...] = sequence_lengths((128,), label="s", from_source=True)
    key_lengths: tuple[int, ...] | None = sequence_lengths(label="keys")
    softmax_scale: float | None = number(tries=(0.1147,))
    descale: bool | None = flag()
    return_lse: bool | None = flag(claimable=True)
    qk_size: int
    v_size: int

    switches = {**dict.fromkeys(DESCALES, "descale"), "cu_seqlens_k": "key_lengths"}
    aliases = {"h": "heads", "s": "s", "batch": "batch", "max_seqlen": "max_seqlen"}

    @property
    def s(self) -> int | None:
        return sum(self.lengths) if self.lengths else None

    @property
    def keys(self) -> int | None:
        return sum(self.key_lengths) if self.key_lengths else self.s

    @property
    def batch(self) -> int | None:
        return len(self.lengths) if self.lengths else None

    @property
    def max_seqlen(self) -> int | None:
        return max(self.lengths) if self.lengths else None

    def inputs(self) -> Tensors:
        bounds = Tensor("int32", Extent("batch", plus=1))
        return {
            "q": Tensor(self.dtype, "s", "heads", "qk_size"),
            "k": Tensor(self.dtype, "keys", "heads", "qk_size"),
            "v": Tensor(self.dtype, "keys", "heads", "v_size"),
            "cu_seqlens": bounds,
            "softmax_scale": float,
            **dict.fromkeys(DESCALES, float if self.descale else None),
            "cu_seqlens_k": bounds if self.key_lengths else None,
        }

    def outputs(self) -> Tensors:
        lse = Tensor("float32", "s", "heads") if self.return_lse else None
        return {"output": Tensor(self.out_dtype, "s", "heads", "v_size"), "lse": lse}

    def rules(self) -> Objections:
        if self.lengths == ():
            yield "lengths", "a batch has at least one sequence, which may be empty"
        if self.key_lengths is None or self.lengths is None:
            return
        if len(self.key_lengths) != len(self.lengths):
            yield "key_lengths", f"there are {len(self.lengths)} lengths and {len(self.key_lengths)} key_lengths"
        elif self.is_set("non_causal"):
            if not sum(self.key_lengths):
                yield "key_lengths", "some sequence has a key"
        elif any(keys < queries for keys, queries in zip(self.key_lengths, self.lengths, strict=True)):
            yield "key_lengths", "a sequence has at least as many keys as queries"

    def flops(self) -> int:
        sequences = zip(self.lengths, self.key_lengths or self.lengths, strict=True)
        pairs = sum(n * keys - n * (n - 1) // 2 * (not self.is_set("non_causal")) for n, keys in sequences)
        return 2 * (self.qk_size + self.v_size) * self.heads * pairs

    def independent(self) -> dict[str, int]:
        return {"heads": SAMPLE_HEADS}

    def read(self, arguments: Arguments) -> Mapping[str, Any]:
        queries, keys = (arguments[name] for name in ("cu_seqlens", "cu_seqlens_k"))
        key_lengths = None if keys is None else tuple(np.diff(keys).tolist())
        return {**super().read(arguments), "lengths": tuple(np.diff(queries).tolist()), "key_lengths": key_lengths}
