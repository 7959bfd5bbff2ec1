"""MLA prefill, and the merge of partial attention."""

import itertools

import torch
from torch import Tensor

from conformance_kernels._call import FLOATS, HALVES, Call

_QK_SIZE, _V_SIZE = 192, 128
_INPUTS = (*HALVES, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def _lengths(call: Call, name: str, offsets: Tensor, rows: int) -> list[int]:
    values = offsets.tolist()
    lengths = [stop - start for start, stop in itertools.pairwise(values)]
    if values[0] != 0 or values[-1] != rows:
        raise call.error(f"{name} must run from 0 to {rows}, not from {values[0]} to {values[-1]}")
    if min(lengths, default=0) < 0:
        raise call.error(f"{name} decreases after entry {lengths.index(min(lengths))}")
    return lengths


def mla_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    softmax_scale: float,
    out_dtype: torch.dtype,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    cu_seqlens_k: Tensor | None = None,
    return_lse: bool | None = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention within each sequence, `[S,H,128]`, and with `return_lse` its log-sum-exp, `[S,H]`.

    On the CPU, wrong offsets raise an error. On a GPU they cannot be read without waiting for it, so the kernel clamps
    them to the tensors.
    """
    call = Call("mla_prefill")
    queries, heads, _ = call.tensor("q", q, _INPUTS, "S", "H", _QK_SIZE)
    keys, _, _ = call.tensor("k", k, (q.dtype,), queries if cu_seqlens_k is None else "Sk", heads, _QK_SIZE)
    call.tensor("v", v, (q.dtype,), keys, heads, _V_SIZE)
    (entries,) = call.tensor("cu_seqlens", cu_seqlens, (torch.int32,), "sequences + 1")
    call.optional("cu_seqlens_k", cu_seqlens_k, (torch.int32,), entries)
    key_offsets = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    if keys < queries:
        raise call.error(f"there are {queries} queries and only {keys} keys")
    if queries and entries < 2:
        raise call.error(f"cu_seqlens has no sequence for the {queries} queries")
    if call.device.type == "cpu":
        lengths = _lengths(call, "cu_seqlens", cu_seqlens, queries)
        for index, (n, n_keys) in enumerate(
            zip(lengths, _lengths(call, "cu_seqlens_k", key_offsets, keys), strict=True)
        ):
            if n_keys < n:
                raise call.error(f"sequence {index} has {n} queries and only {n_keys} keys")
    factors = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    of_q, of_k, of_v = (1.0 if value is None else call.number(name, value) for name, value in factors.items())
    logit_scale = call.number("softmax_scale", softmax_scale) * of_q * of_k
    out = call.result((queries, heads, _V_SIZE), out_dtype)
    lse = call.empty((queries, heads), torch.float32) if return_lse else None
    call.run(q, k, v, cu_seqlens, key_offsets, logit_scale, of_v, out, lse, filling=out)
    return out if lse is None else (out, lse)


def attention_merge(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, return_lse: bool | None = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The attention over two sets of keys, from that over each. An `lse` of -Inf marks a part with no keys."""
    call = Call("attention_merge")
    shape = call.tensor("out_a", out_a, FLOATS, "S", "H", "D")
    call.tensor("out_b", out_b, (out_a.dtype,), *shape)
    call.tensor("lse_a", lse_a, (torch.float32,), *shape[:2])
    call.tensor("lse_b", lse_b, (torch.float32,), *shape[:2])
    out = call.empty(shape, out_a.dtype)
    lse = call.empty(shape[:2], torch.float32) if return_lse else None
    call.run(out_a, lse_a, out_b, lse_b, out, lse, filling=out)
    return out if lse is None else (out, lse)
