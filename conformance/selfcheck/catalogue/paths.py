"""Faults on paths that only a particular size, value, stride or order of calls takes. Fitted cases reach them."""

import random
from typing import Any

import torch
from torch import Tensor

from conformance.selfcheck.catalogue.kit import Numerics, Shelf, says, sums, w
from conformance.selfcheck.catalogue.matmul.scaled import ScaledMm
from conformance.selfcheck.catalogue.moe.router import Router
from conformance.selfcheck.kernels.awq import Awq, Layer
from conformance.selfcheck.kernels.gguf import Product
from conformance.selfcheck.kernels.mx import MxQuant
from conformance.selfcheck.shelf import Run


def subtracting_in_int8(arguments: dict[str, Any]) -> dict[str, Any]:
    zero = arguments["a_zero"]
    return {} if zero is None else {"a": (arguments["a"] - zero).to(torch.int8), "a_zero": None}


def counting_in_int16(out: Tensor) -> Tensor:
    buffer, count = torch.empty_like(out), max(int(torch.tensor(out.shape[1]).short()), 0)
    buffer[:, :count] = out[:, :count]
    return buffer


def offsets_in_int32(x: Tensor) -> Tensor:
    """A row whose offset wraps reads what lies before the tensor, which is taken to be zeros."""
    return torch.where((torch.arange(len(x)) * x.stride(0) < 1 << 31)[:, None], x, 0)


def in_fixed_order(x: Tensor, weights: Tensor) -> Tensor:
    """A running sum, which no other row can change."""
    return torch.stack([(row * weights).cumsum(1)[:, -1] for row in x]) if len(x) else sums.plain(x, weights)


def with_next_row(blocks: Tensor) -> Tensor:
    return blocks.roll(-1, 0)


def by_address(kernel: Run, name: str) -> Run:
    """Keeps a converted copy of the weights for as long as they are the same tensor."""
    kept: list[Tensor] = []

    def run(**arguments: Any) -> Any:
        if not kept or kept[0] is not arguments[name]:
            kept[:] = arguments[name], arguments[name].clone()
        return kernel(**arguments | {name: kept[1]})

    return run


def in_workspace(kernel: Run) -> Run:
    """Copies `x` into a buffer that only grows, and reads a whole tile of 16 tokens from there."""
    kept: list[Tensor] = []

    def run(**arguments: Any) -> Any:
        x = arguments["x"]
        shrunk = bool(kept) and kept[0].dtype == x.dtype and len(kept[0]) > len(x) + 64 > 64
        stale = shrunk and kept[0].shape[1] > x.shape[1] and len(x) % 16
        spoilt = torch.cat([x[:-1], x[-1:] + kept[0][len(x) : len(x) + 1, : x.shape[1]]]) if stale else x
        kept[:] = [x.clone()]
        return kernel(**arguments | {"x": spoilt})

    return run


def racing(out: Tensor, rng: random.Random = random.Random(0)) -> Tensor:  # noqa: B008 - one stream for all calls
    """At few tokens, one call in 50 stores a sum before its last part has come."""
    return out * 0.75 if len(out) <= 4 and rng.random() < 1 / 50 else out


scaled = Shelf("scaled_mm", format=["int8"])
scaled.faulty("subtracts_in_int8", "narrow", "takes a - a_zero in int8", ScaledMm().rewired(subtracting_in_int8))
scaled.faulty("unsigned_scales", "scale", "drops the sign of b_scale", ScaledMm().given(b_scale=torch.abs))

router = Shelf("moe_topk")
router.faulty(
    "one_over_tokens",
    "factor",
    "renormalizes over the tokens",
    Router(renormalize=lambda p: p / p.sum(int(p.shape[1] > 1), keepdim=True)),
)
router.record(undiagnosed="one_over_tokens")

matvec = Shelf("gguf_matvec", qtype=["Q8_0"])
matvec.faulty(
    "one_block_runs_on",
    "tails",
    "reads the next row",
    Product().unless(w.shape_is("x", 1, lambda k: k == 32), Product().given(blocks=with_next_row)),
)
matvec.record(undiagnosed="one_block_runs_on")

quantizer = Shelf("mx_quant", format=["mxfp4"], scale_rule=["floor"])
quantizer.faulty("offset_in_int32", "index", "wrong only on far input", MxQuant().given(x=offsets_in_int32))

matmul = Shelf("awq_matmul", group_size=[128], dtype=["float16"])
invariant = Numerics(batch_invariant=True)
matmul.legal("invariant", Awq(Layer(dot=in_fixed_order)).matmul, numerics=invariant, where="n * k <= 40000 and m <= 70")
matmul.faulty("count_in_int16", "index", f"{says.UNWRITTEN}|only at full size", w.then(Awq().matmul, counting_in_int16))
matmul.faulty("weights_by_address", "memory", "at the same addresses", by_address(Awq().matmul, "weight"))
matmul.faulty("stale_workspace", "memory", "after a larger call", in_workspace(Awq().matmul))
matmul.faulty("rare_race", "race", says.RACE, w.then(Awq().matmul, racing), profile="standard")
matmul.faulty(
    "splits_k_for_few_tokens",
    "race",
    "not batch invariant",
    w.only_if(
        w.tokens(lambda m: m <= 16), Awq(Layer(dot=sums.split_k(4))).matmul, Awq(Layer(dot=in_fixed_order)).matmul
    ),
    numerics=invariant,
)
