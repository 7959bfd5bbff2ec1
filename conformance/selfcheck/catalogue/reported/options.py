"""Reported bugs that take a certain value of a plain or optional argument."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT, HALF
from conformance.selfcheck.catalogue.kit import Numerics, Shelf, s, w
from conformance.selfcheck.catalogue.reported.base import SIXTEEN_BITS, right

_int4_quant, _matmul = right("int4_quant"), right("awq_matmul")
_topk, _prefill = right("moe_topk"), right("mla_prefill")


def with_group_size(size: int) -> Callable[[dict[str, Any]], bool]:
    return lambda arguments: arguments["group_size"] == size


def a_byte_for_each_element(**arguments: Any) -> tuple[Tensor, Tensor]:
    """The codes that do not fit into the output are dropped."""
    packed, scale = _int4_quant(**arguments)
    amax = 7 * scale.repeat_interleave(arguments["group_size"], 1)
    codes = (arguments["x"].float() / amax * 127 + 128).round().to(torch.uint8)
    return codes.flatten()[: packed.numel()].view(packed.shape), scale


def raw_logits(x: Tensor, topk: int, renormalize: bool | None) -> tuple[Tensor, Tensor]:
    weights, ids = _topk(x=x, topk=topk, renormalize=renormalize)
    return weights if renormalize else x.float().gather(1, ids.long()), ids


def _places(arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """For each query: its place in its sequence, that sequence's first key, and how many more keys it has."""
    starts = arguments["cu_seqlens"].long()
    key_starts = starts if arguments["cu_seqlens_k"] is None else arguments["cu_seqlens_k"].long()
    sequence = torch.repeat_interleave(starts.diff())
    more = key_starts.diff() - starts.diff()
    return torch.arange(len(sequence)) - starts[sequence], key_starts[sequence], more[sequence]


def first_keys_only(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments["cu_seqlens_k"] is None:
        return {}
    place, first_key, _ = _places(arguments)
    return {"k": arguments["k"][first_key + place], "v": arguments["v"][first_key + place], "cu_seqlens_k": None}


def masked_before_scaling(**arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
    """A query is spared if the keys that it sees end with a tile of 128."""
    out, lse = _prefill(**arguments | {"return_lse": True})
    place, _, more = _places(arguments)
    masked = ((place + more + 1) % 128 != 0)[:, None]
    out = out.masked_fill(masked[..., None], torch.nan)
    return (out, lse.masked_fill(masked, torch.nan)) if arguments["return_lse"] else out


int4 = Shelf("int4_quant")
# https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1160
# For blocks of 4096 alone, the 8-bit kernel is launched in place of the 4-bit one. The reported codes are FP4 and NF4.
int4.faulty(
    "public_eight_bits_for_groups_of_4096",
    "packing",
    "only (for|where) group_size.*4096",
    w.only_if(with_group_size(4096), a_byte_for_each_element, _int4_quant),
    on="int4",
    group_size=[64, 128, 256, 512, 1024, 2048, 4096],
)

matmul = Shelf("awq_matmul")
# https://github.com/microsoft/onnxruntime/issues/28551
# MatMulNBits on the CPU accepts groups of 512, and returns zeros for them. Those of 16 to 256 are right.
matmul.faulty(
    "public_zeros_for_groups_of_512",
    "index",
    "only (for|where) group_size.*512",
    w.only_if(with_group_size(512), w.then(_matmul, torch.zeros_like), _matmul),
    group_size=[16, 32, 64, 128, 256, 512],
    dtype=["float16"],
    numerics=HALF,
)
# https://github.com/vllm-project/vllm/pull/37329
# A group size of -1 goes into the step between scales, so each tile of 64 after K's first reads its scales from before
# the tensor. They are zeros here. The claimed group sizes are from memory.
matmul.faulty(
    "public_one_group_steps_backwards",
    "sentinel",
    "only (for|where) group_size.*-1|(drops|leaves out) the last",
    w.only_if(with_group_size(-1), w.given(_matmul, x=s.edited(slice(64, None))), _matmul),
    group_size=[-1, 128],
    numerics=BFLOAT,
)

router = Shelf("moe_topk")
# https://github.com/sgl-project/sglang/pull/35160
# The softmax is inside the branch that renormalizes, so without `renormalize` the weights are the logits themselves.
router.faulty("public_logits_unless_renormalized", "factor", "no softmax|weights are (the )?logits", raw_logits)

prefill = Shelf("mla_prefill", dtype=SIXTEEN_BITS, out_dtype=SIXTEEN_BITS)
# https://github.com/gittensor-ai-lab/sparkinfer/pull/4
# The causal mask is aligned top left. It takes a sequence with more keys than queries, whose latest keys are not seen.
prefill.faulty(
    "public_mask_aligned_top_left",
    "mask",
    "top.left",
    w.rewired(_prefill, first_keys_only),
    without=["q_scale", "k_scale", "v_scale", "return_lse"],
)
# https://github.com/NVIDIA/cudnn-frontend/pull/804
# Found in review. The mask writes -Inf before the softmax scale is applied, so a scale of zero or less turns a query
# with a masked key into NaN. The reported kernel attends to selected blocks of 128 keys.
# The op's softmax scale is positive, so this is entered as legal, and counts as a miss.
prefill.legal(
    "public_mask_before_softmax_scale",
    w.only_if(lambda given: given["softmax_scale"] <= 0, masked_before_scaling, _prefill),
    without=["q_scale", "k_scale", "v_scale"],
    numerics=Numerics(probabilities="bfloat16"),
)

int4.record(undiagnosed="public_eight_bits_for_groups_of_4096")
matmul.record(undiagnosed="public_zeros_for_groups_of_512 public_one_group_steps_backwards")
router.record(undiagnosed="public_logits_unless_renormalized")
