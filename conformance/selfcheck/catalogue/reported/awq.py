"""Reported bugs of 4-bit products, mixtures of experts and routers."""

from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.declared import BFLOAT, HALF, UNORDERED
from conformance.selfcheck.catalogue.kit import Shelf, put, s, says, w
from conformance.selfcheck.catalogue.moe.router import Router
from conformance.selfcheck.catalogue.reported.base import crashing, right
from conformance.selfcheck.kernels.awq import Awq, Layer, unpack

_GROUPS = [32, 64, 128]
_TUNING_RUNS = 100
_SHORT_BUFFER = "the buffer of the last chunk is too short"
_matmul, _experts, _moe = right("awq_matmul"), right("awq_expert_matmul"), right("awq_moe")


def without_second_warp(x: Tensor) -> Tensor:
    """Zero the upper 32 of each 64 columns."""
    return x.masked_fill(torch.arange(x.shape[-1]) % 64 >= 32, 0)


class Autotuned:
    """On a new shape it runs many times to tune itself, and each run adds to the output."""

    def __init__(self) -> None:
        self._tuned: set[tuple[int, ...]] = set()

    def __call__(self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        shape = (len(x), *weight.shape)
        runs = 1 if shape in self._tuned else _TUNING_RUNS
        self._tuned.add(shape)
        return _matmul(x=x, weight=weight, scales=scales, zeros=zeros) * runs


def sorted_with_a_tail(arguments: dict[str, Any]) -> bool:
    pairs = arguments["topk_ids"].numel()
    return pairs >= max(16, 4 * len(arguments["weight"])) and arguments["x"].shape[1] % 64 != 0


def last_group_lost(scales: Tensor) -> Tensor:
    return put(scales, (slice(None), -1), without_second_warp(scales[:, -1]))


def mapped_unchecked(arguments: dict[str, Any]) -> dict[str, Any]:
    table = arguments["expert_map"]
    return {} if table is None else {"topk_ids": table[arguments["topk_ids"]], "expert_map": None}


def ends_in_a_short_chunk(arguments: dict[str, Any]) -> bool:
    m, topk = arguments["topk_ids"].shape
    return m > 65536 and m % 65536 != 0 and topk > 1


matmul = Shelf("awq_matmul", dtype=["float16"])
# https://github.com/vllm-project/vllm/pull/13227
# Where N is an odd multiple of 64, the kernel for tiles of 64 columns stores as many results as that for 128, so a warp
# overwrites its neighbour's columns.
matmul.faulty(
    "reported_odd_multiple_of_64_columns",
    "tails",
    "only columns 32 to 63 mod 64$|only the last 32 columns",
    w.only_if(w.shape_is("scales", 1, lambda n: n % 128 == 64), w.then(_matmul, without_second_warp), _matmul),
    group_size=_GROUPS,
    where="n % 64 == 0 and n % group_size == 0",
    numerics=HALF,
)
# https://github.com/ModelCloud/GPTQModel/pull/2351
# Repacking for ExLlamaV2 takes 1 off each zero point, within four bits. A zero point of 0 becomes 15.
matmul.faulty(
    "reported_zero_point_0_wraps",
    "packing",
    "only where .*zero.* is 0$|zero points? of 0",
    Awq(Layer(zeros=lambda words: s.replaced(0, 15)(unpack(words)))).matmul,
    where="n % 32 == 0 and k % 32 == 0",
    numerics=HALF,
)
# https://github.com/triton-lang/triton/issues/3755
# A split-K product adds into its output by atomics, and the autotuner does not clear that between its trials. The first
# call for each M, N and K is wrong, and later ones are right. The reported product has unquantized weights.
matmul.faulty("reported_first_call_of_a_shape", "memory", says.RACE, Autotuned(), numerics=UNORDERED)

experts = Shelf("awq_expert_matmul")
# https://github.com/ml-explore/mlx/pull/4009
# The kernel for sorted tokens runs from 16 (token, expert) pairs on, if there are 4 for each expert. Where K is no
# multiple of 64 it masks the last tile along the wrong axis, and half of the columns lose the tail of K.
experts.faulty(
    "reported_tail_masked_on_wrong_axis",
    "tails",
    "only columns 32 to 63 mod 64$|only the last 32 columns|(drops|leaves out) the last|the last 32 of K",
    w.only_if(sorted_with_a_tail, w.given(_experts, scales=last_group_lost), _experts),
    group_size=_GROUPS,
    numerics=BFLOAT,
)

moe = Shelf("awq_moe", numerics=BFLOAT)
# https://github.com/vllm-project/vllm/pull/46408
# An id of -1 indexes `expert_map` from its end, so the slot goes to the last expert if that one is local.
moe.faulty(
    "reported_no_expert_maps_to_last",
    "sentinel",
    "(looks|takes) an id of -1 (up|for the last)",
    w.rewired(_moe, mapped_unchecked),
)
# https://github.com/sgl-project/sglang/pull/3679
# Tokens go in chunks of 65536. For a shorter chunk after the first, the buffer of hidden states is cut to one row for
# each token, not `topk` rows, and an assertion fails.
moe.faulty(
    "reported_short_last_chunk",
    "tails",
    _SHORT_BUFFER,
    w.only_if(ends_in_a_short_chunk, crashing(_SHORT_BUFFER), _moe),
    without=["expert_map"],
)

router = Shelf("moe_topk")
# https://github.com/kekzl/imp/pull/2056
# Each of 256 threads offers one expert, so a wider router never picks an expert from 256 on.
router.faulty(
    "reported_only_first_256_experts",
    "index",
    "only experts from 256 on",
    Router(pick=lambda p, topk: p[:, :256].topk(topk, 1).indices),
)

matmul.record(undiagnosed="reported_zero_point_0_wraps")
moe.record(undiagnosed="reported_short_last_chunk")
router.record(undiagnosed="reported_only_first_256_experts")
