"""How a layer's weights and activations are quantized, whichever tool wrote it down."""

from dataclasses import dataclass

from conformance.formats import E2M1, FP8_FORMATS, MX_FORMATS, Groups, NumberFormat
from conformance.formats.numbers import INT4, INT8, UINT4

UNQUANTIZED = "unquantized"
METHODS = ("none", "fp8", "quark", "awq", "compressed-tensors", "gguf")

_INTEGERS = {fmt.name: fmt for fmt in (INT8, INT4, UINT4)}
_ELEMENTS: dict[str, NumberFormat] = {**FP8_FORMATS, **MX_FORMATS, **_INTEGERS, "nvfp4": E2M1}


@dataclass(frozen=True)
class Spec:
    """One side of a product.

    Attributes:
        format: An FP8 or MX format, `nvfp4`, `int8`, `int4`, `uint4`, or a GGUF block type.
        granularity: `tensor`, `channel`, `token`, `group` or `block`; empty for GGUF.
        static: The checkpoint holds the activations' scale; for NVFP4, their global scale.
    """

    format: str
    granularity: str = ""
    group_size: int | None = None
    static: bool = False
    symmetric: bool = True
    scale_rule: str = "even"

    @property
    def family(self) -> str:
        """`fp8`, `mx`, `nvfp4`, `int8`, `int4` or `gguf`."""
        if self.format in FP8_FORMATS:
            return "fp8"
        if self.format in MX_FORMATS:
            return "mx"
        return self.format.removeprefix("u") if self.format in _ELEMENTS else "gguf"

    @property
    def element(self) -> NumberFormat:
        return _ELEMENTS[self.format]

    def groups(self, shape: tuple[int, ...]) -> Groups:
        return Groups.of(shape, self.granularity, self.group_size)

    def __str__(self) -> str:
        if self.family in ("mx", "nvfp4", "gguf"):
            return self.format
        words = [self.format, f"{self.granularity}{self.group_size or ''}"]
        return ":".join(words + ["static"] * self.static + ["asymmetric"] * (not self.symmetric))


@dataclass(frozen=True)
class Scheme:
    """A side that is None stays in floating point."""

    weight: Spec | None = None
    activation: Spec | None = None

    def __str__(self) -> str:
        return " x ".join(str(spec) for spec in (self.weight, self.activation) if spec) or UNQUANTIZED


def mx(format: str, scale_rule: str = "even") -> Spec:
    return Spec(format, "group", 32, scale_rule=scale_rule)


# What `quantization` makes of a 16-bit model.
ON_LOAD = {
    "fp8": Scheme(Spec("e4m3fn", "tensor"), Spec("e4m3fn", "token")),
    "ptpc_fp8": Scheme(Spec("e4m3fn", "channel"), Spec("e4m3fn", "token")),
    "int8": Scheme(Spec("int8", "channel"), Spec("int8", "token")),
    **{name: Scheme(mx(name), mx(name)) for name in MX_FORMATS},
    "mxfp4_mxfp6_e2m3": Scheme(mx("mxfp4"), mx("mxfp6_e2m3")),
}
