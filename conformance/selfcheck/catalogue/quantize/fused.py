"""`act_quant` and `rms_norm_quant`."""

from typing import Any

import torch

from conformance.backends.torch.scale_layouts import to_layout
from conformance.selfcheck.catalogue.declared import AWAY
from conformance.selfcheck.catalogue.kit import Numerics, Shelf, s, says, w
from conformance.selfcheck.kernels.fused import ActQuant, Gate, NormQuant, Quantizer, halves

OWN = Numerics(intermediates="input")
NARROW: dict[str, Any] = {"numerics": OWN, "dtype": ["bfloat16"]}

act = Shelf("act_quant")
act.legal("plain", ActQuant(quantizer=Quantizer(divide=s.by_reciprocal)))
act.legal("in_own_type", ActQuant("own"), numerics=OWN, on="float16 bfloat16")
act.legal("sigmoid_from_tanh", ActQuant(gate=Gate(sigmoid=lambda g: 0.5 + 0.5 * torch.tanh(g / 2))), on="silu e4m3fn")
act.legal("quantizes_in_bfloat16", ActQuant("own", Quantizer(stage="own")), on="e4m3fn int8", **NARROW)
act.legal("ties_away", ActQuant(quantizer=Quantizer(rounding=s.ties_away)), on="int8", numerics=AWAY)
base = ActQuant("own")
act.faulty("swapped", "packing", "swaps gate and up", base.but(gate=Gate(lambda *both: halves(*both)[::-1])), **NARROW)
act.faulty(
    "tanh_for_erf", "factor", "uses GELU's tanh form", ActQuant(gate=Gate(named=lambda _: "gelu_tanh")), on="gelu"
)
act.faulty(
    "exponential_overflows",
    "saturation",
    says.OVERFLOW,
    ActQuant(gate=Gate(sigmoid=lambda g: g.exp() / (1 + g.exp()))),
    on="silu",
)
act.faulty(
    "gate_clamped_below",
    "saturation",
    "clamps the gate from below too",
    base.but(gate=Gate(clamp_gate=s.clamp_to)),
    **NARROW,
)
act.faulty(
    "signed_amax", "scale", says.SIGNED_AMAX, base.but(quantizer=Quantizer(magnitude=s.same)), on="e4m3fn", **NARROW
)
act.faulty(
    "amax_of_128",
    "tails",
    "takes amax over only the first 128 columns",
    base.but(quantizer=Quantizer(magnitude=s.abs_without(128))),
    on="token",
    **NARROW,
)
act.faulty(
    "truncates", "rounding", says.TRUNCATES, base.but(quantizer=Quantizer(rounding=torch.trunc)), on="e4m3fn", **NARROW
)
act.faulty("zero_scale", "zero", says.ZERO_SCALE, ActQuant(quantizer=Quantizer(scale=s.same)), on="e4m3fn")
act.faulty("ignores_ue8m0", "scale", "ignores ue8m0", base.but(quantizer=Quantizer(power=s.same)), **NARROW)
act.faulty(
    "rows_of_scales",
    "packing",
    "scale is stored transposed",
    ActQuant(lay_out=lambda scale, layout: to_layout(scale.T.reshape(scale.shape) if layout else scale, layout)),
)

act.record(undiagnosed="exponential_overflows zero_scale")

norm = Shelf("rms_norm_quant")
norm.legal("plain", NormQuant())
norm.legal("in_own_type", NormQuant("own"), numerics=OWN, on="float16 bfloat16")
norm.legal("from_the_stored_sum", NormQuant(seen=lambda x, total: s.to_bf16(total)), on="bfloat16")
norm.legal("by_a_root", NormQuant(factor=lambda mean, eps: 1 / (mean + eps).sqrt()), on="e4m3fn")
plain = NormQuant("own")
norm.faulty(
    "eps_outside",
    "factor",
    "adds eps after the root",
    plain.but(factor=lambda mean, eps: 1 / (mean.sqrt() + eps)),
    **NARROW,
)
norm.faulty("fixed_eps", "factor", "takes 1e-06 for eps", plain.given(eps=lambda _: 1e-6), **NARROW)
norm.faulty(
    "unbiased_mean",
    "factor",
    "by k - 1",
    NormQuant(mean_square=lambda h: h.square().sum(1, keepdim=True) / max(h.shape[1] - 1, 1)),
)
norm.faulty(
    "squares_in_float16",
    "narrow",
    says.OVERFLOW,
    plain.but(mean_square=lambda h: h.half().square().float().mean(1, keepdim=True)),
    on="float16",
    numerics=OWN,
)
norm.faulty(
    "tail_of_the_mean",
    "tails",
    "columns out of the mean",
    plain.but(mean_square=lambda h: s.without_tail(8)(h).square().mean(1, keepdim=True)),
    **NARROW,
)
norm.faulty("stale_residual", "memory", "does not update the residual", plain.but(update=lambda old, _: old), **NARROW)
norm.faulty("without_residual", "factor", "normalizes x without the residual", plain.but(seen=lambda x, _: x), **NARROW)
norm.faulty(
    "one_plus_weight", "factor", r"multiplies by 1 \+ weight", plain.given(weight=lambda weight: 1 + weight), **NARROW
)
norm.faulty("row_stride", "strides", "wrong only on (sliced|far) input", plain.given(x=w.as_if_dense_rows), **NARROW)
norm.record(undiagnosed="eps_outside squares_in_float16")
