"""Faults that only a tensor of more than 2^31 elements, or one float32 value in billions, brings out."""

from typing import Any

import torch

from conformance.selfcheck.kernels.fp8 import Fp8Quant
from conformance.selfcheck.kernels.gguf import Decoder, Product
from conformance.selfcheck.shelf import Run, Shelf

_ROWS = 256


def wrapping(kernel: Run, name: str, k: int, output_axis: int = 0, limit: int = 1 << 31) -> Run:
    """Works through the rows of one argument, which it finds by an element index that wraps at `limit`."""

    def run(**arguments: Any) -> Any:
        rows, outputs = arguments[name], list[torch.Tensor]()
        for start in range(0, max(len(rows), 1), _ROWS):
            index = torch.arange(start, min(start + _ROWS, len(rows)))
            result = kernel(**arguments | {name: rows[index * k % limit // k]})
            parts = result if isinstance(result, tuple) else (result,)
            outputs = outputs or [_for_all_rows(part, len(rows), output_axis) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output.narrow(output_axis, start, len(index)).copy_(part)
        return tuple(outputs)

    return run


def _for_all_rows(part: torch.Tensor, rows: int, axis: int) -> torch.Tensor:
    return part.new_empty([rows if index == axis else size for index, size in enumerate(part.shape)])


fp8 = Shelf("fp8_quant", format=["e4m3fn"])
fp8.faulty(
    "32_bit_index",
    "index",
    "32-bit index",
    wrapping(Fp8Quant(), "x", 7168),
    profile="full",
    granularity=["token"],
    where="k == 7168",
    without=["scale", "pad_rows_to"],
)
fp8.faulty(
    "one_input",
    "codes",
    "zero where",
    Fp8Quant(load=lambda x: torch.where(x == 0.0123456, 0.0, x)),
    profile="full",
    granularity=["tensor"],
    dtype=["float32"],
    where="m == 1024",
)

dequant = Shelf("gguf_dequant", qtype=["Q8_0"], where="k == 7168")
dequant.faulty("32_bit_index", "index", "32-bit index", wrapping(Decoder(), "blocks", 7168), profile="full")

matvec = Shelf("gguf_matvec", qtype=["Q8_0"], where="k == 7168")
matvec.faulty("32_bit_index", "index", "32-bit index", wrapping(Product(), "blocks", 7168, 1), profile="full")
