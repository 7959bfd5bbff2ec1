"""A matrix in a block format, among an op's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from conformance.bounds import Weights
from conformance.bounds.weights import ScaledCodes
from conformance.formats import E8M0_BIAS, Array, BlockFormat, BlockType, Format, Packing, Quantized, numpy_dtype
from conformance.op.calls import Arguments
from conformance.op.signature.tensor import Length, Tensor, split
from conformance.references.numpy.blocks import block_factors, code_values, decode, decode_with_offsets, element_scales

DECODING = "decoding"


@dataclass(frozen=True)
class Operand:
    """`[rows, columns]` in a `format`, and the names that the op gives its stored parts.

    Attributes:
        stack: An axis in front of every part, as for experts.
    """

    format: Format
    rows: Length
    columns: Length
    codes: str
    scale: str = ""
    zero_point: str = ""
    offset: str = ""
    global_scale: str = ""
    stack: str | None = None

    @classmethod
    def of(
        cls, fmt: Format, rows: Length, columns: Length, codes: str, prefix: str = "", stack: str | None = None
    ) -> "Operand":
        """With every part that the format has, under its own name after the `prefix`."""
        parts = {part: prefix + part for part in stored_parts(fmt, rows, columns)} | {"codes": codes}
        return cls(fmt, rows, columns, stack=stack, **parts)

    @property
    def block_format(self) -> BlockFormat:
        """Its format, for code that GGUF's types do not reach."""
        assert isinstance(self.format, BlockFormat)
        return self.format

    @property
    def names(self) -> dict[str, str]:
        """Each part's name, by its field in `Quantized`."""
        return {part: getattr(self, part) for part in Quantized._fields if getattr(self, part)}

    def tensors(self) -> dict[str, Tensor | None]:
        """For a signature. A named part that this format lacks is None."""
        stored = stored_parts(self.format, self.rows, self.columns, *filter(None, [self.stack]))
        return {name: stored.get(part) for part, name in self.names.items()}

    def named(self, parts: Quantized) -> dict[str, Array]:
        return {name: getattr(parts, part) for part, name in self.names.items()}

    def parts(self, arguments: Arguments, index: int | None = None) -> Quantized:
        """Its parts among `arguments`; with an `index`, those of one matrix of the stack."""
        found = {part: arguments[name] for part, name in self.names.items() if arguments.get(name) is not None}
        return Quantized(**{part: array if index is None else array[index] for part, array in found.items()})

    def weights(self, arguments: Arguments, index: int | None = None) -> Weights:
        """Under the conventions of the `Numerics` that the arguments hold as `DECODING`, if any."""
        fmt, parts, numerics = self.format, self.parts(arguments, index), arguments.get(DECODING)
        if numerics and isinstance(fmt, BlockFormat):
            if numerics.offsets and parts.zero_point is not None and not fmt.offset:
                return Weights(*decode_with_offsets(fmt, parts, numerics.offsets))
            if numerics.e8m0_zero and fmt.scale == "e8m0":
                return Weights(decode(fmt, parts)[0] * (element_scales(fmt, parts) != 2.0**-E8M0_BIAS))
        if isinstance(fmt, BlockType) or parts.scale is None:
            return Weights(*decode(fmt, parts))
        codes = code_values(fmt, parts.codes)
        groups = fmt.groups(codes.shape)
        scale, *others = block_factors(fmt, parts)
        share, offsets = (each if each is None else groups.by_row(each) for each in others)
        return ScaledCodes(codes, groups.columns, groups.by_row(scale), share, offsets)


def stored_parts(fmt: Format, rows: Length, columns: Length, *stack: Length) -> Mapping[str, Tensor]:
    """The tensors that hold a matrix, by their fields in `Quantized`."""
    if isinstance(fmt, BlockType):
        row_bytes = split(columns, fmt.weights, times=fmt.size, unit=f"{fmt.name}'s block of {fmt.weights}")
        return {"codes": Tensor("uint8", *stack, rows, row_bytes)}

    def tensor(dtype: str, lengths: list[Length], packing: Packing | None = None, **roles: Any) -> Tensor:
        if packing and packing.word:
            count, words = packing.ratio(fmt.element.bits)
            unit, lengths = f"{count}, the codes that fill whole {packing.word}s", list(lengths)
            dtype, lengths[packing.axis] = packing.word, split(lengths[packing.axis], count, times=words, unit=unit)
        ordered = lengths[::-1] if fmt.transposed else lengths
        return Tensor(numpy_dtype(dtype).name, *stack, *ordered, is_packed=bool(packing and packing.word), **roles)

    blocks = [
        split(length, size, ragged=fmt.ragged, unit=f"{fmt.name}'s block of {size}") if size else 1
        for length, size in zip((rows, columns), fmt.block, strict=True)
    ]
    parts = {"codes": tensor(fmt.element.name, [rows, columns], fmt.packing)}
    if fmt.scale:
        parts["scale"] = tensor("uint8" if fmt.scale == "e8m0" else fmt.scale, blocks, is_scale=True)
    if fmt.zero_point:
        parts["zero_point"] = tensor("int32", blocks, fmt.zero_point, is_added=True)
    if fmt.scale and fmt.offset:
        parts["offset"] = tensor(fmt.scale, blocks, is_added=True)
    if fmt.global_scale:
        parts["global_scale"] = tensor("float32", [1, 1], is_scale=True)
    return parts
