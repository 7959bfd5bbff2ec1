"""Reported bugs of attention and of merging its parts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from conformance.selfcheck.catalogue.kit import Numerics, Shelf, says, w
from conformance.selfcheck.catalogue.reported.base import BAD_LAUNCH, SIXTEEN_BITS, crashing, right

_prefill, _merge = right("mla_prefill"), right("attention_merge")


def finite_infinity(**arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
    """The log-sum-exp stands in for a row's greatest logit, which is at most the log of its length below it."""
    out, lse = _prefill(**arguments | {"return_lse": True})
    least = -5e4 * abs(arguments["softmax_scale"])
    lost = lse < least
    out = out.masked_fill(lost[..., None], 0)
    return (out, lse.masked_fill(lost, least)) if arguments["return_lse"] else out


def scales_lost(arguments: dict[str, Any]) -> dict[str, Any]:
    return {"k_scale": None, "v_scale": None} if arguments["return_lse"] else {}


def with_the_first_stride(arguments: dict[str, Any]) -> dict[str, Any]:
    """What lies between and after the heads of `out_b` reads as zeros. Rows that are not dense are copied first."""
    a, b = arguments["out_a"], arguments["out_b"]
    size, rows = b.shape[2], b.shape[0] * b.shape[1]
    used, own = (max(x.stride(1), size) if x.stride(2) == 1 else size for x in (a, b))
    if used == own:
        return {}
    offsets = torch.arange(rows)[:, None] * used + torch.arange(size)
    memory = pad(b.reshape(rows, size), (0, 1, 0, 1))
    return {"out_b": memory[(offsets // own).clamp_max(rows), (offsets % own).clamp_max(size)].view(b.shape)}


def too_many_threads(arguments: dict[str, Any]) -> bool:
    _, heads, head_size = arguments["out_a"].shape
    return heads * min(head_size // 8, 32) > 1024


prefill = Shelf("mla_prefill", out_dtype=SIXTEEN_BITS, numerics=Numerics(probabilities="bfloat16"))
# https://github.com/flashinfer-ai/flashinfer/issues/4267
# The running maximum starts at -5e4, not -Inf. A query whose every q·k is below that, before the softmax scale, gets
# zeros.
prefill.faulty(
    "reported_maximum_starts_finite",
    "mask",
    "finite (mask|maximum)|maximum starts",
    finite_infinity,
    without=["q_scale", "k_scale", "v_scale"],
    dtype=SIXTEEN_BITS,
)
# https://github.com/flashinfer-ai/flashinfer/issues/1023
# The entry point that returns the log-sum-exp passes `k_scale` and `v_scale` on by position, where nothing reads them.
prefill.faulty(
    "reported_lse_path_drops_scales",
    "factor",
    "ignores [kv]_scale",
    w.rewired(_prefill, scales_lost),
    dtype=["float8_e4m3fn"],
)

merge = Shelf("attention_merge")
# https://github.com/local-inference-lab/vllm/pull/17
# Both parts are read with the head stride of the first. It takes two different strides, as when one part is contiguous
# and the other is the first 128 of heads padded to 192.
merge.faulty(
    "reported_one_stride_for_both_parts",
    "strides",
    says.STRIDES,
    w.rewired(_merge, with_the_first_stride),
    where="head_size % 8 == 0",
)
# https://github.com/lightseekorg/tokenspeed/pull/1185
# One block holds all of a token's heads, with a thread for each 8 elements and at most 32 for a head. Over 1024 threads
# the launch fails, as with 96 heads of 128.
merge.faulty(
    "reported_all_heads_in_one_block",
    "index",
    BAD_LAUNCH,
    w.only_if(too_many_threads, crashing(BAD_LAUNCH), _merge),
    dtype=SIXTEEN_BITS,
    where="head_size == 64 or head_size == 128 or head_size == 256 or head_size == 512",
)

prefill.record(undiagnosed="reported_maximum_starts_finite")
merge.record(undiagnosed="reported_all_heads_in_one_block")
