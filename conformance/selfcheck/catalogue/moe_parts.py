"""The parts of a mixture of experts: AWQ's decoder and matmuls, and the router."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from conformance.api import Numerics
from conformance.selfcheck.catalogue import says
from conformance.selfcheck.kernels import steps as s
from conformance.selfcheck.kernels import sums
from conformance.selfcheck.kernels import wrappers as w
from conformance.selfcheck.kernels.awq import Layer, unpack
from conformance.selfcheck.kernels.steps import BF16, F16, F32, Stage, Step, Store, put
from conformance.selfcheck.shelf import Shelf

HALF, BFLOAT = Numerics(intermediates="float16"), Numerics(intermediates="bfloat16")


def folded_in_half(q: Tensor, zero: Tensor, scale: Tensor) -> Tensor:
    return (q * scale - (zero * scale).half()).half().float()


def plain_order(words: Tensor) -> Tensor:
    return unpack(words, tuple(range(8)))


@dataclass(frozen=True)
class Awq:
    """`served` picks which of an expert's (token, slot) pairs are computed."""

    layer: Layer = field(default_factory=Layer)
    stage: Stage = F32
    store: Store = s.cast
    served: Step = s.same
    buffer: Callable[[tuple[int, ...]], Tensor] = torch.zeros

    def dequant(self, weight: Tensor, scales: Tensor, zeros: Tensor, **_: object) -> Tensor:
        layer = self.layer
        group = layer.group(torch.arange(len(weight)), len(weight) // len(scales)).clamp(0, len(scales) - 1)
        return self.store(
            layer.decode(layer.codes(weight), layer.zeros(zeros)[group], scales.float()[group]), scales.dtype
        )

    def matmul(self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, **_: object) -> Tensor:
        return self.store(self.layer(x.float(), weight, scales, zeros, s.staged(self.stage, x.dtype)), x.dtype)

    def experts(
        self, x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor, topk_ids: Tensor, **_: object
    ) -> Tensor:
        out = self.buffer((*topk_ids.shape, scales.shape[-1])).to(x.dtype)
        for e in topk_ids[topk_ids >= 0].unique().tolist():
            token, slot = self.served((topk_ids == e).nonzero()).T
            out[token, slot] = self.matmul(x[token], weight[e], scales[e], zeros[e])
        return out


dequant = Shelf("awq_dequant")
dequant.legal("plain", Awq().dequant)
dequant.legal("folded_in_half", Awq(Layer(decode=folded_in_half)).dequant, numerics=HALF, dtype=["float16"])
dequant.faulty("zeros_in_plain_order", "packing", "zero points' nibbles", Awq(Layer(zeros=plain_order)).dequant)
dequant.faulty("group_edge", "packing", "only", Awq(Layer(group=lambda row, size: (row + 1) // size)).dequant)
dequant.faulty("truncates", "rounding", says.TRUNCATES, Awq(store=s.cast_with(torch.trunc)).dequant, dtype=["bfloat16"])

matmul = Shelf("awq_matmul")
matmul.legal("plain", Awq().matmul)
matmul.legal("folded_in_half", Awq(Layer(decode=folded_in_half)).matmul, numerics=HALF, dtype=["float16"])
matmul.legal(
    "bfloat16_parts",
    Awq(Layer(dot=sums.split_k(8, s.through(BF16))), "own").matmul,
    numerics=BFLOAT,
    dtype=["bfloat16"],
)
matmul.legal(
    "half_parts",
    Awq(Layer(dot=sums.split_k(8, s.through(F16))), "own").matmul,
    numerics=Numerics(intermediates="float16", split_k=8),
    dtype=["float16"],
)
matmul.faulty(
    "bfloat16_accumulator",
    "narrow",
    "accumulator|partial sums|× the reference",
    Awq(Layer(dot=sums.running(32, s.through(BF16)))).matmul,
    numerics=BFLOAT,
    dtype=["bfloat16"],
)
matmul.faulty(
    "one_zero_point",
    "packing",
    "only the last column",
    Awq(Layer(zeros=lambda words: put(unpack(words), (-1, -1), unpack(words)[-1, -1] + 1)), "own").matmul,
    numerics=BFLOAT,
    dtype=["bfloat16"],
)
matmul.faulty(
    "one_group_as_128",
    "sentinel",
    "of K",
    Awq(Layer(activations=lambda x: put(x, (..., slice(128, None)), 0))).matmul,
    group_size=[-1],
)
matmul.faulty("unaligned", "strides", says.LAYOUT, w.given(Awq().matmul, x=w.aligned_down))

experts = Shelf("awq_expert_matmul")
experts.legal("plain", Awq().experts)
experts.legal("half_weights", Awq(stage="own").experts, numerics=HALF, dtype=["float16"])
experts.faulty(
    "wraps_minus_one",
    "sentinel",
    "id of -1",
    w.given(Awq().experts, topk_ids=lambda ids: ids % (ids.max() + 1) if ids.numel() else ids),
)
experts.faulty("unwritten_for_minus_one", "memory", says.STALE, Awq(buffer=torch.empty).experts)
experts.faulty("one_tile_an_expert", "tails", "only|zero", Awq(served=lambda pairs: pairs[:64]).experts)


@dataclass(frozen=True)
class Router:
    softmax: Step = lambda x: x.softmax(1)
    pick: Callable[[Tensor, int], Tensor] = lambda p, topk: p.topk(topk, 1).indices
    renormalize: Step = lambda p: p / p.sum(1, keepdim=True)

    def __call__(self, x: Tensor, topk: int, renormalize: bool | None) -> tuple[Tensor, Tensor]:
        p = self.softmax(x.float())
        ids = self.pick(p, topk)
        weights = p.gather(1, ids)
        return self.renormalize(weights) if renormalize else weights, ids.int()


def by_zeroing(p: Tensor, topk: int) -> Tensor:
    """Marks each pick with 0, which a weight that has underflowed equals."""
    ids = []
    for _ in range(topk):
        ids.append(p.argmax(1, keepdim=True))
        p = p.scatter(1, ids[-1], 0.0)
    return torch.cat(ids, 1)


def by_value(p: Tensor, topk: int) -> Tensor:
    """Looks each of the greatest values up again, so equal ones get one id."""
    return (p[:, None] == p.topk(topk, 1).values[..., None]).int().argmax(2)


router = Shelf("moe_topk")
router.legal("plain", Router())
router.legal("ascending_ids", Router(pick=lambda p, topk: p.topk(topk, 1).indices.sort(1).values))
router.legal("last_of_equals", Router(pick=lambda p, topk: p.sort(dim=1, stable=True).indices[:, -topk:]))
router.legal("in_bfloat16", Router(lambda x: x.to(BF16).softmax(1).float()), numerics=BFLOAT)
router.faulty("repeats_after_underflow", "zero", "distinct|twice", Router(pick=by_zeroing))
router.faulty("repeats_ties", "rounding", "distinct|twice", Router(pick=by_value))
router.faulty("no_peak_taken_off", "mask", "NaN|only", Router(lambda x: x.exp() / x.exp().sum(1, keepdim=True)))
router.faulty("ignores_renormalize", "factor", "ignores renormalize", Router(renormalize=s.same))
router.faulty("byte_ids", "index", "only", w.then(Router(), lambda ids: ids % 256, 1))
