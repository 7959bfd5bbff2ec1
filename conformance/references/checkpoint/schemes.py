"""How a layer's weights and activations are quantized, whichever tool wrote it down."""

from dataclasses import dataclass

from conformance.formats import E2M1, FP8_FORMATS, MX_FORMATS, Groups, NumberFormat
from conformance.formats.numbers import NF4, IntFormat

UNQUANTIZED = "unquantized"
# Each with the `api` that brought it.
METHODS = dict.fromkeys(("none", "fp8", "quark", "awq", "compressed-tensors", "gguf"), 1)
METHODS |= dict.fromkeys(("gptq", "modelopt", "mxfp4", "bitsandbytes", "mlx"), 2)

_INTEGERS = {
    f"{kind}{bits}": IntFormat(f"{kind}{bits}", least, least + (1 << bits) - 1)
    for bits in range(2, 9)
    for kind, least in (("int", -1 << bits - 1), ("uint", 0), ("affine", 0))
}
_ELEMENTS: dict[str, NumberFormat] = {**FP8_FORMATS, **MX_FORMATS, **_INTEGERS, "nvfp4": E2M1, "nf4": NF4}
_MX_WEIGHTS = ("mxfp4", "mxfp8_e4m3")


@dataclass(frozen=True)
class Spec:
    """One side of a product.

    Attributes:
        format: An FP8 or MX format, `nvfp4`, `nf4`, `intN`, `uintN`, `affineN`, or a GGUF block type.
        granularity: `tensor`, `channel`, `token`, `group`, `block` or a cache's `head`; empty for GGUF.
        static: The checkpoint holds the activations' scale; for NVFP4, their global scale.
        ue8m0: Dynamic scales are meant to be rounded up to powers of two.
    """

    format: str
    granularity: str = ""
    group_size: int | None = None
    static: bool = False
    symmetric: bool = True
    scale_rule: str = "even"
    ue8m0: bool = False

    @property
    def family(self) -> str:
        """`fp8`, `mx`, `nvfp4`, `nf4`, `affine`, `int8`, `int4`, `intn` for other integers, or `gguf`."""
        if self.format in FP8_FORMATS:
            return "fp8"
        if self.format in MX_FORMATS:
            return "mx"
        if self.format not in _INTEGERS:
            return self.format if self.format in _ELEMENTS else "gguf"
        known = {"int8": "int8", "int4": "int4", "uint4": "int4"}
        return "affine" if self.format.startswith("affine") else known.get(self.format, "intn")

    @property
    def weight_format(self) -> str | None:
        """What `weight_matmul` calls it, if it takes it."""
        if self.family.startswith("int") and self.granularity != "block":
            bits = self.element.bits
            return f"uint{bits}b{1 << bits - 1}" if self.symmetric else f"uint{bits}"
        return self.format if self.family in ("affine", "nf4", "nvfp4") or self.format in _MX_WEIGHTS else None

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


FP8_CACHE = Spec("e4m3fn", "tensor", static=True)


def nvfp4(*, activation: bool = False) -> Spec:
    return Spec("nvfp4", "group", 16, static=activation)


# What `quantization` makes of a 16-bit model.
ON_LOAD = {
    "fp8": Scheme(Spec("e4m3fn", "tensor"), Spec("e4m3fn", "token")),
    "ptpc_fp8": Scheme(Spec("e4m3fn", "channel"), Spec("e4m3fn", "token")),
    "int8": Scheme(Spec("int8", "channel"), Spec("int8", "token")),
    **{name: Scheme(mx(name), mx(name)) for name in MX_FORMATS},
    "mxfp4_mxfp6_e2m3": Scheme(mx("mxfp4"), mx("mxfp6_e2m3")),
}
