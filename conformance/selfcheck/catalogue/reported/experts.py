"""Reported bugs of mixtures of experts, their grouped products and their routers."""

from typing import Any

import torch
from torch import Tensor

from conformance.backends.torch import AllTorchOps
from conformance.backends.torch.scale_layouts import from_layout, to_layout
from conformance.selfcheck.catalogue.kit import Numerics, Shelf, says, w
from conformance.selfcheck.catalogue.reported.base import SIXTEEN_BITS
from conformance.selfcheck.catalogue.reported.gguf import overflowing_half
from conformance.selfcheck.kernels.moe import AnyMoe

_torch = AllTorchOps()
_STAGED = Numerics(intermediates="input")
_STAGED_ON_HOPPER = Numerics(intermediates="input", accumulator_bits=14, promote_every=128)
_BIASES = ["w13_bias", "w2_bias"]


def weighted_twice(**arguments: Any) -> Tensor:
    """Each choice is computed as a token of its own."""
    x, weights, ids = arguments["x"], arguments["topk_weights"], arguments["topk_ids"]
    apart = {
        "x": x.repeat_interleave(ids.shape[1], 0),
        "topk_weights": weights.reshape(-1, 1),
        "topk_ids": ids.reshape(-1, 1),
    }
    choices = _torch.moe(**arguments | apart).view(*ids.shape, x.shape[1])
    return (choices * weights[..., None]).sum(1).to(x.dtype)


def scales_its_only_choice(arguments: dict[str, Any]) -> bool:
    return arguments["topk_ids"].shape[1] == 1 and arguments["routed_scale"] not in (None, 1)


def at_unpadded_offsets(scale: Tensor) -> Tensor:
    _, rows, columns = scale.shape
    stored = torch.stack([to_layout(own, "swizzled").view(torch.uint8) for own in scale])
    read = stored.as_strided(stored.shape, (rows * stored.shape[2], *stored.stride()[1:]))
    return torch.stack([from_layout(own, "swizzled", rows, columns) for own in read]).view(scale.dtype)


def _grouped(format: str, **arguments: Any) -> Tensor:
    return _torch.grouped_scaled_mm(**arguments)


def first_group_only(**arguments: Any) -> Tensor:
    y = _grouped(**arguments)
    y[int(arguments["offsets"][0]) :] = 0
    return y


def overhanging(**arguments: Any) -> Tensor:
    """The columns past N come from the next expert's weights, and are stored last."""
    y, stray = _grouped(**arguments), _grouped(**arguments | {"b": arguments["b"].roll(-1, 0)})
    excess = -y.shape[1] % 128
    y[1:, :excess] = stray[:-1, :excess]
    return w.overrunning(128)(y)


def closed_groups_score_zero(**arguments: Any) -> tuple[Tensor, Tensor]:
    x, bias, groups = arguments["x"].float(), arguments["bias"], arguments["groups"]
    scores = x.sigmoid() if arguments["scoring"] else x.softmax(1)
    keys = (scores + bias).unflatten(1, (groups, x.shape[1] // groups))
    best = keys.topk(2).values.sum(2).topk(arguments["topk_groups"]).indices
    is_open = torch.zeros_like(keys[..., 0]).scatter(1, best, 1.0)
    ids = (keys * is_open[..., None]).flatten(1).topk(arguments["topk"]).indices
    return _finished(scores.gather(1, ids), arguments), ids.int()


def biased_weights(**arguments: Any) -> tuple[Tensor, Tensor]:
    weights, ids = _torch.moe_topk(**dict[str, Any](arguments, renormalize=False))
    return _finished(weights + arguments["bias"][ids], arguments), ids


def _finished(weights: Tensor, arguments: dict[str, Any]) -> Tensor:
    return weights / weights.sum(1, keepdim=True) if arguments["renormalize"] else weights


def _has_biased_softmax_of_128_by_8(arguments: dict[str, Any]) -> bool:
    is_biased_softmax = arguments["bias"] is not None and not arguments["scoring"]
    return is_biased_softmax and (arguments["x"].shape[1], arguments["topk"]) == (128, 8)


moe = Shelf("moe", api=2, dtype=SIXTEEN_BITS, numerics=_STAGED)
# https://github.com/vllm-project/vllm/pull/31962
# Triton's second product is multiplied by the router's weight before its bias is added, so that bias is not weighted.
moe.faulty(
    "filed_bias_after_router_weight",
    "factor",
    "bias.*(not weighted|unweighted|after the (router's )?weight)|weight.*before.*bias",
    w.only_if(lambda given: given["weight_on_input"], _torch.moe, AnyMoe(weighs="before the bias")),
    without=["ue8m0", "limit", "routed_scale"],
    format=["e4m3fn", "int8"],
    a_format=["e4m3fn", "int8"],
)
# https://github.com/vllm-project/vllm/pull/43694
# Under `weight_on_input`, the CUTLASS path weights the output as well. From memory, that option needs a `topk` of 1.
moe.faulty(
    "filed_router_weight_on_both_sides",
    "factor",
    "weight.*(twice|squared)|only (for|where|with) weight_on_input",
    w.only_if(lambda given: given["weight_on_input"], weighted_twice, _torch.moe),
    without=[*_BIASES, "ue8m0", "limit", "routed_scale"],
    format=["e4m3fn"],
    a_format=["e4m3fn"],
    granularity=["tensor", "channel"],
    activation=["silu", "gelu"],
    where="k % 16 == 0 and n % 16 == 0",
    numerics=_STAGED_ON_HOPPER,
)
# https://github.com/vllm-project/vllm/issues/41935
# DeepGEMM's FP8 path does not hand the limit to its activation. It takes a gate or an up beyond the limit.
moe.faulty(
    "filed_limit_dropped",
    "saturation",
    "(ignores|without|no) (the |a )?(limit|clamp)|not clamp|only (for|where|with) limit",
    w.given(_torch.moe, limit=lambda _: None),
    without=[*_BIASES, "routed_scale"],
    format=["e4m3fn"],
    a_format=["e4m3fn"],
    granularity=["block"],
    activation=["silu"],
    dtype=["bfloat16"],
    where="k % 128 == 0 and n % 128 == 0",
    numerics=_STAGED_ON_HOPPER,
)
# https://github.com/sgl-project/sglang/pull/40187
# With one choice, the second product goes straight into the output. A routed scale other than 1 then overwrites that
# with the sum of a buffer that nothing has written.
moe.faulty(
    "filed_one_choice_scaled_from_unwritten_buffer",
    "memory",
    f"{says.UNWRITTEN}|{says.STALE}",
    w.only_if(scales_its_only_choice, lambda x, routed_scale, **_: torch.empty_like(x) * routed_scale, _torch.moe),
    without=["ue8m0"],
    format=["e4m3fn", "int8", "uint4b8", "uint4"],
)
# https://github.com/vllm-project/vllm/pull/35497
# Each expert's swizzled scales of `w2` are padded to 128 rows, and are looked for at offsets without that padding.
# Where K is no multiple of 128, as at 2880, all experts but the first get wrong scales.
moe.faulty(
    "filed_expert_scales_at_unpadded_offsets",
    "index",
    f"{says.SCALE_INDEX}|only (for|where) k.*128",
    w.given(_torch.moe, w2_scale=at_unpadded_offsets),
    without=[*_BIASES, "expert_map", "limit", "routed_scale"],
    format=["nvfp4"],
    a_format=["nvfp4"],
    activation=["silu"],
    where="k % 64 == 0 and n % 64 == 0",
)

grouped = Shelf("grouped_scaled_mm", api=2, format=["e4m3fn"], granularity=["tensor"], out_dtype=SIXTEEN_BITS)
# https://github.com/flashinfer-ai/flashinfer/issues/3792
# cuDNN 9.18 to 9.20 computes the first expert's group, and leaves the rows of all others zero.
grouped.faulty(
    "filed_first_group_only",
    "index",
    "only the first (expert|group)|(experts|groups|rows).*(are|stay) zero",
    first_group_only,
    without=["masked", "align"],
    where="k % 16 == 0 and n % 16 == 0",
)
# https://github.com/huggingface/kernels-community/issues/1153
# The store is masked by rows alone, so a tile that overhangs N lands in the next row. The tile is autotuned, and is 128
# here. The same report's reads past K are left out.
grouped.faulty(
    "filed_tile_overhangs_into_next_row",
    "tails",
    "writes (past|beyond|outside|after)|only (for|where) n.*128",
    w.only_if(w.shape_is("b", 1, lambda n: n % 128 != 0), overhanging, _grouped),
    without=["masked", "align"],
    numerics=Numerics(accumulator_bits=14, promote_every=128),
)

by_id = Shelf("gguf_expert_matmul", api=2)
# https://github.com/ggml-org/llama.cpp/pull/26223
# Metal's tiled kernel casts the activations to float16, so one beyond that range makes its results Inf or NaN. That it
# runs from 32 tokens on is from memory. The float16 intermediates that it declares excuse this.
by_id.legal(
    "filed_half_activations_in_tiles",
    w.only_if(
        w.tokens(lambda m: m >= 32), w.given(_torch.gguf_expert_matmul, x=overflowing_half), _torch.gguf_expert_matmul
    ),
    qtype=["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"],
    dtype=["float32"],
    numerics=Numerics(intermediates="float16"),
)

router = Shelf("moe_topk", api=2)
# https://github.com/sgl-project/sglang/pull/3705
# The experts of closed groups score 0, not -Inf. They are chosen where the bias leaves fewer than `topk` open experts
# above zero.
router.faulty(
    "filed_closed_groups_score_zero",
    "mask",
    "(closed|masked|outside|other).*groups?|groups?.*(closed|masked)",
    w.only_if(lambda given: given["groups"] and given["bias"] is not None, closed_groups_score_zero, _torch.moe_topk),
    without=["routed_scale"],
)
# https://github.com/MetaX-MACA/vLLM-metax/pull/284
# The softmax kernel for 8 of 128 experts leaves the bias in the weights. Its ids are right, and so are other sizes.
router.faulty(
    "filed_bias_in_weights_for_8_of_128",
    "factor",
    "bias.*(in|part of) the weights|weights.*(include|hold|with).*bias",
    w.only_if(_has_biased_softmax_of_128_by_8, biased_weights, _torch.moe_topk),
    without=["groups", "topk_groups", "routed_scale"],
)
moe.record(undiagnosed="filed_router_weight_on_both_sides filed_expert_scales_at_unpadded_offsets")
grouped.record(undiagnosed="filed_first_group_only filed_tile_overhangs_into_next_row")
router.record(undiagnosed="filed_closed_groups_score_zero")
