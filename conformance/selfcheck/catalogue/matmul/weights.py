"""`weight_matmul` and `weight_dequant`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.backends.torch.layout import tiles, untiled
from conformance.backends.torch.weights import decoded
from conformance.selfcheck.catalogue.declared import FLUSH
from conformance.selfcheck.catalogue.kit import F16, Binary, Block, Numerics, Shelf, Step, Store, ix, s, says, sums

OWN = Numerics(intermediates="input")
NARROW: dict[str, Any] = {"numerics": OWN, "dtype": ["bfloat16"]}
NIBBLES = "uint4b8 uint4 affine4 nf4 mxfp4 nvfp4"


@dataclass(frozen=True)
class Dequant(Block):
    store: Store = s.cast

    def __call__(self, out_dtype: torch.dtype, **weights: Any) -> Tensor:
        return self.store(decoded(**weights), out_dtype)


@dataclass(frozen=True)
class Matmul(Block):
    stage: s.Stage = s.F32
    activations: Step = s.same
    dot: sums.Dot = sums.plain
    add: Binary = torch.add

    def __call__(self, x: Tensor, bias: Tensor | None, **weights: Any) -> Tensor:
        keep = s.staged(self.stage, x.dtype)
        y = keep(self.dot(self.activations(x.float()), keep(decoded(**weights))))
        return (y if bias is None else self.add(y, bias)).to(x.dtype)


def in_int8(x: Tensor) -> Tensor:
    blocks = tiles(x, "group", 32)
    step = (blocks.abs().amax(3, keepdim=True) / 127).clamp_min(s.TINY)
    return untiled((blocks / step).round() * step, x.shape)


def by_token(x: Tensor, code: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    most = torch.finfo(code).max if code.is_floating_point else 127
    step = (x.abs().amax(1, keepdim=True) / most).clamp_min(s.TINY)
    return (x / step if code.is_floating_point else (x / step).round()).to(code).float() * step


def whole_groups(arguments: dict[str, Any]) -> dict[str, Any]:
    """A ragged last group takes the scale of the one before it."""
    is_ragged = arguments["group_size"] and 2 * arguments["weight"].shape[1] % arguments["group_size"]
    return {"scale": ix.repeated(1, -1)(arguments["scale"])} if is_ragged else {}


dequant = Shelf("weight_dequant")
dequant.legal("plain", Dequant())
dequant.legal(
    "in_float16", Dequant(s.cast_through(F16)), numerics=Numerics(intermediates="float16"), on="uint4 affine4 nf4"
)
dequant.faulty("nibbles", "packing", says.NIBBLES, Dequant().given(weight=s.swap_nibbles), on=NIBBLES)
dequant.faulty("twos_complement", "codes", "two's complement", Dequant().given(weight=lambda w: w ^ 0x88), on="uint4b8")
dequant.faulty(
    "ragged_group",
    "tails",
    "scale from the wrong index|first group's scales throughout|only the last (8|9|72) columns",
    Dequant().rewired(whole_groups),
    on="uint4",
)
dequant.faulty("subtracts_offsets", "factor", "subtracts the offsets", Dequant().given(offset=torch.neg))
dequant.faulty("truncates", "rounding", says.TRUNCATES, Dequant(s.cast_truncating), on="nf4")
dequant.faulty(
    "top_bit_of_3",
    "packing",
    "only columns 2 mod 8",
    Dequant().given(weight=lambda w: w & ~(torch.arange(w.shape[1]) % 3 == 1).byte()),
    on="uint3",
)

matmul = Shelf("weight_matmul")
matmul.legal("plain", Matmul(dot=sums.backwards))
matmul.legal("in_own_type", Matmul("own"), numerics=OWN, on="float16 bfloat16")
matmul.legal(
    "int8_activations", Matmul(activations=in_int8), numerics=Numerics(activation_block=32), on="uint4b8 uint4 affine8"
)
W4A8 = Numerics(activation_block=1 << 20, activation_format="e4m3fn")
matmul.legal("fp8_by_token", Matmul(activations=by_token), numerics=W4A8, on="uint4b8")
matmul.legal(
    "int8_by_token",
    Matmul(activations=lambda x: by_token(x, torch.int8)),
    numerics=Numerics(activation_block=1 << 20),
    on="uint4",
)
matmul.faulty(
    "undeclared_fp8", "narrow", "quantized to FP8", Matmul(activations=by_token), on="uint4b8", legal_under=W4A8
)
base = Matmul("own")
matmul.faulty(
    "zero_points_plus_one",
    "codes",
    "for 1 more than it is",
    base.given(zero_point=lambda z: z + 1),
    on="uint8",
    **NARROW,
)
matmul.faulty("unsigned_scales", "scale", "drops the sign", base.given(scale=torch.abs), on="uint4b8", **NARROW)
matmul.faulty(
    "inverted_global_scale",
    "factor",
    "global scale for its reciprocal",
    base.given(global_scale=torch.reciprocal),
    **NARROW,
)
matmul.faulty(
    "bias_twice", "factor", "applies bias twice", base.but(add=lambda y, bias: y + 2 * bias), on="nf4", **NARROW
)
matmul.faulty(
    "ragged_group",
    "tails",
    "scale from the wrong index|first group's scales throughout",
    base.rewired(whole_groups),
    on="affine4",
    **NARROW,
)
matmul.faulty("float16_activations", "narrow", says.OVERFLOW, Matmul(activations=s.to_f16), on="uint4b8 bfloat16")
matmul.faulty(
    "flushed_scales",
    "rounding",
    "flushes subnormal scales",
    Matmul().given(scale=s.flush_f16),
    on="uint8b128 float16",
    legal_under=FLUSH,
)
matmul.faulty(
    "tail_of_k",
    "tails",
    "leaves the last (2|8) of K out of the sum",
    base.but(activations=s.without_tail(32)),
    on="uint4b8",
    **NARROW,
)
matmul.record(undiagnosed="tail_of_k")
