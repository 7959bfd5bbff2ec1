"""The signature of `moe`."""

from dataclasses import replace

from conformance.formats import FORMATS, BlockFormat, scaled
from conformance.formats.blocks import grouped
from conformance.op import Arguments
from conformance.op.signature import (
    Extent,
    Length,
    Objections,
    Operand,
    Tensor,
    Tensors,
    axis,
    choice,
    count,
    flag,
    number,
)
from conformance.ops.gating import Gated
from conformance.ops.matmul.fp8 import BLOCK
from conformance.ops.moe.signature import MoeSignature
from conformance.ops.quantize.fused import BLOCK_FORMATS, BYTE_FORMATS, SCALE_RULE
from conformance.ops.quantize.scaling import Scaling
from conformance.ops.scale_layouts import power_scales

_INTEGERS = ("uint4b8", "uint4")
_ACTIVATIONS = {**{name: (name,) for name in (*BYTE_FORMATS, "nvfp4")}, "mxfp4": ("mxfp4", "mxfp8_e4m3")}


class AnyMoeSignature(Gated, MoeSignature):
    format: str = choice((*BYTE_FORMATS, "mxfp4", "nvfp4", *_INTEGERS), "e4m3fn")
    granularity: str = choice(("tensor", "channel", "block", "group"), "channel")
    group_size: int | None = count(label="g", claimable=True, tries=(128, 32, 64))
    a_format: str | None = choice((*BYTE_FORMATS, *BLOCK_FORMATS), None, label="a_", exclusive=True, guessed=False)
    scale_rule: str | None = SCALE_RULE
    ue8m0: bool | None = power_scales()
    bias: bool | None = flag()
    weight_on_input: bool | None = flag(claimable=True, guessed=False)
    routed_scale: float | None = number(claimable=True, tries=(2.5,))
    experts: int = axis(4, label="e", most=515)

    first = ("format", "granularity", "group_size", "a_format", "scale_rule", "ue8m0")
    switches = {
        **{f"{layer}_{part}": "format" for layer in ("w13", "w2") for part in ("zero_point", "global_scale")},
        **dict.fromkeys(("w13_bias", "w2_bias"), "bias"),
        **dict.fromkeys(("x_scale", "hidden_scale"), "a_format"),
    }

    @property
    def block_format(self) -> BlockFormat:
        if self.format in BYTE_FORMATS:
            return replace(scaled(BYTE_FORMATS[self.format], self.granularity, BLOCK), ragged=False)
        if self.format in _INTEGERS:
            return replace(grouped(self.format, self.group_size, self.dtype), ragged=False)
        return FORMATS[self.format]

    @property
    def activation_format(self) -> BlockFormat | None:
        """Under weights by tensor its scale is static, by channel for each token, and by block for each 128."""
        if self.a_format not in BYTE_FORMATS:
            return FORMATS.get(self.a_format or "")
        return scaled(BYTE_FORMATS[self.a_format], self.granularity.replace("block", "group"), BLOCK)

    def scalings(self, arguments: Arguments) -> tuple[Scaling | None, Scaling | None]:
        if (fmt := self.activation_format) is None:
            return None, None
        given = (arguments.get(name) for name in ("x_scale", "hidden_scale"))
        first, second = (
            Scaling(fmt, each if each is None else each.item(), self.scale_rule, bool(self.ue8m0)) for each in given
        )
        return first, second

    def layer(self, name: str, rows: Length, columns: Length) -> Operand:
        parts = {part: f"{name}_{part}" for part in ("scale", "zero_point", "global_scale")}
        return Operand(self.block_format, rows, columns, name, stack="experts", **parts)

    def inputs(self) -> Tensors:
        is_calibrated = self.a_format == "nvfp4" or (self.a_format and self.granularity == "tensor")
        scale = Tensor("float32", 1, 1, is_scale=True) if is_calibrated else None
        widths = {"w13_bias": Extent("n", times=2), "w2_bias": Extent("k")}
        biases = {name: Tensor(self.dtype, "experts", width, is_added=True) for name, width in widths.items()}
        return {
            **super().inputs(),
            "x_scale": scale,
            "hidden_scale": scale,
            **(biases if self.bias else dict.fromkeys(biases)),
        }

    def rules(self) -> Objections:
        yield from super().rules()
        if (self.format in BYTE_FORMATS) == (self.granularity == "group"):
            yield "granularity", "FP8 and int8 have the granularities tensor, channel and block, and the others group"
        if (self.format in _INTEGERS) != (self.group_size is not None):
            yield "group_size", "group_size goes with uint4b8 and uint4, and they need it"
        if self.a_format not in (None, *_ACTIVATIONS.get(self.format, ())):
            allowed = " or ".join(_ACTIVATIONS.get(self.format, ["not quantized"]))
            yield "a_format", f"under weights in {self.format}, the activations are {allowed}"
        if str(self.a_format).startswith("mx") != (self.scale_rule is not None):
            yield "scale_rule", "scale_rule goes with activations in an MX format, and they need it"
        if self.ue8m0 and not (self.granularity == "block" and str(self.a_format).startswith("e")):
            yield "ue8m0", "ue8m0 goes with FP8 activations under weights by block"
        if self.bias and self.weight_on_input:
            yield "weight_on_input", "weight_on_input goes with no bias"
