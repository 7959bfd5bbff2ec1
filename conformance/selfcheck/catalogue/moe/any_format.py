"""`moe`, above all with quantized activations."""

from dataclasses import replace
from typing import Any

import torch

from conformance.selfcheck.catalogue.kit import Numerics, Shelf, ix, put, s, says, sums
from conformance.selfcheck.kernels.fused import Gate, halves
from conformance.selfcheck.kernels.moe import AnyMoe

OWN = Numerics(intermediates="input")
FP8: dict[str, Any] = {"format": ["e4m3fn"], "a_format": ["e4m3fn"]}
FP4: dict[str, Any] = {"format": ["mxfp4", "nvfp4"], "a_format": ["mxfp4", "nvfp4"]}
GPT_OSS: dict[str, Any] = {"format": ["mxfp4"], "activation": ["swiglu_oai"]}
FLOOR = 1 / (448 * 512)

shelf = Shelf("moe")
shelf.legal("in_own_type", AnyMoe("own", operands="own"), numerics=OWN)
shelf.legal(
    "as_on_hopper",
    AnyMoe("own", dot=sums.truncating(14, 128)).quantizing(scale=s.at_least(FLOOR), divide=s.by_reciprocal),
    numerics=replace(OWN, accumulator_bits=14, promote_every=128, min_scale=FLOOR),
    **FP8,
)
shelf.legal(
    "quantizes_in_bfloat16",
    AnyMoe("own").quantizing(stage="own"),
    on="bfloat16",
    numerics=OWN,
    format=["e4m3fn", "int8"],
    a_format=["e4m3fn", "int8"],
)
shelf.legal(
    "weighs_late",
    AnyMoe(weighs="after the first product").unless(lambda a: not a["weight_on_input"], AnyMoe()),
    on="tensor",
    **FP8,
)
shelf.legal(
    "weighs_early",
    AnyMoe(weighs="before the second quantizer"),
    on="channel",
    without=("w13_bias", "weight_on_input"),
    **FP8,
)

# All of these declare 16-bit intermediates, as real kernels do, which widens their limits.
faults = Shelf("moe", numerics=OWN, dtype=["bfloat16"])
base = AnyMoe("own")
for name, formats in (("fp8", FP8), ("int8", {"format": ["int8"], "a_format": ["int8"]}), ("fp4", FP4)):
    faults.faulty(
        f"{name}_one_lost_token",
        "tails",
        "only (the last row|row 32)$",
        base.but(served=lambda pairs: pairs[:-1] if len(pairs) > 32 else pairs),
        **formats,
    )
    faults.faulty(
        f"{name}_swapped_halves",
        "packing",
        "swaps gate and up",
        base.but(gate=Gate(lambda *both: halves(*both)[::-1])),
        **formats,
    )
    faults.faulty(
        f"{name}_first_scale_throughout",
        "index",
        "first expert's w2_scale|w2_scale from the wrong index",
        base.given(w2_scale=ix.clamped(0, 0)),
        **formats,
    )
    faults.faulty(f"{name}_gain", "factor", r"1\.0[45]\d*×", base.then(lambda y: y * 1.05), **formats)
    faults.faulty(
        f"{name}_second_unquantized", "scale", "does not quantize the hidden", base.but(second=None), **formats
    )
faults.faulty("drops_w13_scale", "factor", "ignores w13_scale", base.given(w13_scale=torch.ones_like), **FP8)
faults.faulty(
    "drops_global_scale",
    "factor",
    "ignores w2_global_scale",
    base.given(w2_global_scale=torch.ones_like),
    format=["nvfp4"],
)
faults.faulty(
    "one_static_scale",
    "scale",
    "under x_scale|x_scale for hidden_scale",
    base.rewired(lambda a: {"hidden_scale": a["x_scale"]}),
    on="tensor",
    **FP8,
)
faults.faulty("truncates_codes", "rounding", says.TRUNCATES, base.quantizing(rounding=torch.trunc), **FP8)
faults.faulty("signed_amax", "scale", says.SIGNED_AMAX, base.quantizing(magnitude=s.same), on="block", **FP8)
faults.faulty(
    "floor_for_all_rules",
    "scale",
    "matches scale rule floor",
    base.quantizing(rule=lambda _: "floor"),
    format=["mxfp4"],
    a_format=["mxfp4"],
)
faults.faulty(
    "clamps_gate_below",
    "saturation",
    "clamps the gate from below too",
    AnyMoe(gate=Gate(clamp_gate=s.clamp_to)),
    numerics=Numerics(),
    format=["mxfp4"],
    activation=["silu"],
    limit=[7],
)
faults.faulty(
    "up_clamped_above_only",
    "saturation",
    "clamps up from above only",
    base.but(gate=Gate(clamp_up=torch.clamp_max)),
    **GPT_OSS,
)
faults.faulty(
    "unclamped_gate",
    "saturation",
    "does not clamp the gate",
    base.but(gate=Gate(clamp_gate=lambda g, _: g)),
    limit=[7],
    **FP8,
)
faults.faulty("no_up_offset", "factor", "does not add 1 to up", base.but(gate=Gate(up_offset=0)), **GPT_OSS)
faults.faulty("plain_sigmoid", "factor", "uses SiLU", base.but(gate=Gate(alpha=1)), **GPT_OSS)
faults.faulty(
    "not_interleaved",
    "packing",
    "as two halves, not interleaved",
    base.but(gate=Gate(lambda both, _: halves(both, False))),
    **GPT_OSS,
)
faults.faulty(
    "bias_unweighted",
    "factor",
    "adds w2_bias after the router's weight",
    base.but(weighs="before the bias"),
    without=("weight_on_input",),
    **GPT_OSS,
)
faults.faulty("ignores_routed_scale", "factor", "ignores routed_scale", base.given(routed_scale=lambda _: None), **FP8)
faults.faulty(
    "weighs_the_output",
    "factor",
    "applies the top-k weight to the output",
    base.given(weight_on_input=lambda _: None),
    **FP8,
)
faults.faulty("stale_slots", "memory", says.STALE_OUTPUT, base.but(slots=torch.empty), **FP8)
faults.faulty(
    "one_hidden_column", "tails", "leaves the last 1 of N", base.but(hidden=lambda h: put(h, (..., -1), 0)), **FP4
)
faults.record(
    undiagnosed="int8_second_unquantized truncates_codes signed_amax floor_for_all_rules one_hidden_column",
    misdiagnosed="int8_second_unquantized",
)
