"""AWQ layers and the fused MoE.

A layer `in -> out` has int32 weights `[in,out/8]`, scales `[in/g,out]` and int32 zeros `[in/g,out/8]`. Experts add a
leading axis. A `group_size` of -1 is one group, and an expert id that is out of range contributes nothing.
"""

import torch
from torch import Tensor

from conformance_kernels._call import FLOATS, HALVES, Call

_INT32 = (torch.int32,)


def _check_groups(
    call: Call, prefix: str, weight: Tensor, scales: Tensor, zeros: Tensor, group_size: int, *dtypes: torch.dtype
) -> None:
    """Check the scales and zeros of weights that are checked already."""
    *experts, k, words = weight.shape
    size = k if group_size == -1 else call.count("group_size, if not -1,", group_size)
    groups = call.quotient(f"the input width of {prefix.rstrip('_') or 'weight'}", k, size)
    call.tensor(f"{prefix}scales", scales, dtypes, *experts, groups, 8 * words)
    call.tensor(f"{prefix}zeros", zeros, _INT32, *experts, groups, words)


def awq_dequant(weight: Tensor, scales: Tensor, zeros: Tensor, group_size: int) -> Tensor:
    """`W[K,N]` in the scales' dtype."""
    call = Call("awq_dequant")
    k, words = call.tensor("weight", weight, _INT32, "K", "N/8")
    _check_groups(call, "", weight, scales, zeros, group_size, *HALVES)
    out = call.empty((k, 8 * words), scales.dtype)
    call.run(weight, scales, zeros, out, filling=out)
    return out


def awq_matmul(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, group_size: int) -> Tensor:
    """`x @ W`, `[M,N]`."""
    call = Call("awq_matmul")
    m, k = call.tensor("x", x, HALVES, "M", "K")
    _, words = call.tensor("weight", weight, _INT32, k, "N/8")
    _check_groups(call, "", weight, scales, zeros, group_size, x.dtype)
    out = call.empty((m, 8 * words), x.dtype)
    call.run(x, weight, scales, zeros, out, filling=out)
    return out


def awq_expert_matmul(
    x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, topk_ids: Tensor, group_size: int
) -> Tensor:
    """Each token times each of its experts, `[M,T,N]`."""
    call = Call("awq_expert_matmul")
    m, k = call.tensor("x", x, HALVES, "M", "K")
    _, _, words = call.tensor("weight", weight, _INT32, "E", k, "N/8")
    _check_groups(call, "", weight, scales, zeros, group_size, x.dtype)
    _, topk = call.tensor("topk_ids", topk_ids, _INT32, m, "T")
    out = call.empty((m, topk, 8 * words), x.dtype)
    call.run(x, weight, scales, zeros, topk_ids, out, filling=out)
    return out


def awq_moe(
    x: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w13_zeros: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    w2_zeros: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    group_size: int,
    expert_map: Tensor | None = None,
) -> Tensor:
    """`Σ weight · (silu(gate) * up) @ W2`, `[M,K]`. `expert_map` takes an id to its place in the weights, or to -1."""
    call = Call("awq_moe")
    m, k = call.tensor("x", x, HALVES, "M", "K")
    experts, _, words = call.tensor("w13", w13, _INT32, "E", k, "2N/8")
    call.quotient("N", 4 * words, 8)
    call.tensor("w2", w2, _INT32, experts, 4 * words, call.quotient("K", k, 8))
    _check_groups(call, "w13_", w13, w13_scales, w13_zeros, group_size, x.dtype)
    _check_groups(call, "w2_", w2, w2_scales, w2_zeros, group_size, x.dtype)
    _, topk = call.tensor("topk_ids", topk_ids, _INT32, m, "T")
    call.tensor("topk_weights", topk_weights, (torch.float32,), m, topk)
    call.optional("expert_map", expert_map, _INT32, "all experts")
    out = call.empty((m, k), x.dtype)
    layers = (w13, w13_scales, w13_zeros, w2, w2_scales, w2_zeros)
    call.run(x, *layers, topk_weights, topk_ids, expert_map, out, filling=out)
    return out


def moe_topk(x: Tensor, topk: int, renormalize: bool | None = False) -> tuple[Tensor, Tensor]:
    """The `topk` greatest softmax weights of the router logits `x[M,E]`, in float32, and their int32 ids."""
    call = Call("moe_topk")
    m, experts = call.tensor("x", x, FLOATS, "M", "E")
    if call.count("topk", topk) > experts:
        raise call.error(f"topk is {topk}, but there are only {experts} experts")
    weights, ids = call.empty((m, topk), torch.float32), call.empty((m, topk), torch.int32)
    call.run(x, bool(renormalize), weights, ids, filling=ids)
    return weights, ids
