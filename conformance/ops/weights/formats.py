"""The parameters that name a block format, shared by the families' signatures."""

from conformance.formats import BLOCK_TYPES, FP8_FORMATS, HALF_DTYPES, MX_FORMATS, BlockType, FloatFormat
from conformance.formats.blocks import FORMATS, GROUPED_FORMATS, BlockFormat, awq, grouped, int4, microscaling, scaled
from conformance.op.signature import Objections, Operand, Signature, choice, count
from conformance.references.numpy.integer import INT4_FORMATS

GRANULARITIES = ("tensor", "token", "group", "block")


def _is_mx(fmt: BlockFormat) -> bool:
    return isinstance(fmt.element, FloatFormat) and fmt == microscaling(fmt.name, fmt.element)


FP8_FORMAT = choice(FP8_FORMATS, "e4m3fn")
MX_FORMAT = choice(MX_FORMATS, "mxfp4", takes=_is_mx)


class Fp8(Signature):
    format: str = FP8_FORMAT
    granularity: str = choice(GRANULARITIES, "tensor")
    group_size: int | None = count(label="g", claimable=True, tries=(128, 32, 64, 48, 1, 2048))

    @property
    def block_format(self) -> BlockFormat:
        return scaled(FP8_FORMATS[self.format], self.granularity, self.group_size)

    def rules(self) -> Objections:
        yield from super().rules()
        if (self.granularity in ("group", "block")) != (self.group_size is not None):
            yield "granularity", "group_size goes with the granularities group and block, and they need it"


class Int4(Signature):
    format: str = choice(INT4_FORMATS, "int4")
    group_size: int = count(128, least=2, label="g", claimable=True, tries=(32, 64, 48, 2, 2048))

    @property
    def block_format(self) -> BlockFormat:
        return int4(INT4_FORMATS[self.format], self.group_size)

    def rules(self) -> Objections:
        yield from super().rules()
        if self.group_size % 2:
            yield "group_size", f"group_size must be even, as two codes share a byte, not {self.group_size}"


class Mx(Signature):
    format: str = MX_FORMAT

    @property
    def block_format(self) -> BlockFormat:
        return FORMATS[self.format]


class Awq(Signature):
    group_size: int = count(128, least=-1, label="g", claimable=True, tries=(-1, 32, 64, 48, 1, 512))
    dtype: str = choice(HALF_DTYPES, "float16", argument=False)

    @property
    def block_format(self) -> BlockFormat:
        return awq(self.group_size, self.dtype)

    def rules(self) -> Objections:
        yield from super().rules()
        if self.group_size == 0:
            yield "group_size", "group_size is -1 for one group, or else at least 1"


class AnyWeights(Signature):
    """`weight[n,k]`. Without a `group_size` a row is one group, unless the format has blocks of its own."""

    format: str = choice(
        (*GROUPED_FORMATS, "mxfp4", "mxfp8_e4m3", "nvfp4"), "uint4b8", takes=lambda fmt: not fmt.transposed
    )
    group_size: int | None = count(label="g", claimable=True, tries=(128, 32, 64, 16, 48, 512))

    switches = dict.fromkeys(("zero_point", "offset", "global_scale"), "format")

    @property
    def block_format(self) -> BlockFormat:
        return FORMATS.get(self.format) or grouped(self.format, self.group_size, self.output_dtype)

    @property
    def operand(self) -> Operand:
        return Operand(self.block_format, "n", "k", "weight", "scale", "zero_point", "offset", "global_scale")

    def is_exclusive(self, name: str) -> bool:
        return self.format in GROUPED_FORMATS if name == "group_size" else super().is_exclusive(name)

    def rules(self) -> Objections:
        yield from super().rules()
        if self.group_size and self.format in FORMATS:
            yield "group_size", f"{self.format} has blocks of its own, and no group_size"


class Gguf(Signature):
    qtype: str = choice(BLOCK_TYPES, "Q4_0", from_source=True)
    n: int
    k: int

    @property
    def block_format(self) -> BlockType:
        return BLOCK_TYPES[self.qtype]
