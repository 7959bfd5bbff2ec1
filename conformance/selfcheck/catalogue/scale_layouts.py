"""Scales in the layouts of tensor cores, `nvfp4_matmul`, and results in FP8: the torch backend's, with one fault."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.backends.torch.scale_layouts import LayoutOps, from_layout, to_layout
from conformance.selfcheck.catalogue.declared import BFLOAT
from conformance.selfcheck.catalogue.kit import Shelf, s, says, w
from conformance.selfcheck.shelf import Run

OPS = LayoutOps()
SWIZZLED: dict[str, Any] = {"api": 2, "scale_layout": ["swizzled"]}


def plainly(stored: Tensor) -> Tensor:
    """What a swizzling reader must be given to see these bytes in plain order."""
    return to_layout(stored, "swizzled")


def tiles_by_column(stored: Tensor) -> Tensor:
    tiles = stored.view(torch.uint8).reshape(len(stored) // 128, stored.shape[1] // 4, 512)
    return tiles.transpose(0, 1).reshape(stored.shape).view(stored.dtype)


def unwritten_padding(**arguments: Any) -> tuple[Tensor, Tensor]:
    packed, scale = OPS.nvfp4_quant(arguments["x"], arguments["global_scale"])
    padded = torch.empty((len(scale) + -len(scale) % 128, scale.shape[1] + -scale.shape[1] % 4), dtype=torch.uint8)
    padded[: len(scale), : scale.shape[1]] = scale.view(torch.uint8)
    return packed, to_layout(padded, "swizzled").view(scale.dtype)


def only(kernel: Callable[..., Any], *left_out: str) -> Run:
    return lambda **arguments: kernel(**{name: value for name, value in arguments.items() if name not in left_out})


mx_quant = Shelf("mx_quant", **SWIZZLED)
mx_quant.legal("swizzled", OPS.mx_quant, on="mxfp4 floor")
mx_quant.faulty(
    "swizzled_tiles_by_column",
    "packing",
    "orders the tiles of scale by column",
    w.then(OPS.mx_quant, tiles_by_column, 1),
)

nvfp4_quant = Shelf("nvfp4_quant", **SWIZZLED)
nvfp4_quant.faulty("swizzled_stale_padding", "memory", "columns that pad scale are not zero", unwritten_padding)

mx_dequant = Shelf("mx_dequant", **SWIZZLED)
mx_dequant.faulty("not_swizzled", "packing", "as if it were not swizzled", w.given(OPS.mx_dequant, scale=plainly))

nvfp4 = Shelf("nvfp4_matmul")
nvfp4.legal("plain", OPS.nvfp4_matmul)
nvfp4.legal("bfloat16_global_scales", w.given(OPS.nvfp4_matmul, a_global_scale=s.to_bf16), numerics=BFLOAT)
nvfp4.faulty(
    "one_global_scale", "factor", "ignores a_global_scale", w.given(OPS.nvfp4_matmul, a_global_scale=torch.ones_like)
)
nvfp4.faulty("nibbles", "packing", says.NIBBLES, w.given(OPS.nvfp4_matmul, b=s.swap_nibbles))
nvfp4.faulty(
    "flushes_scales",
    "rounding",
    "flushes subnormal",
    w.given(OPS.nvfp4_matmul, b_scale=lambda scale: s.flush(2.0**-6)(scale.float()).to(scale.dtype)),
)
nvfp4.faulty(
    "b_not_swizzled",
    "packing",
    "reads b_scale as if it were not",
    w.given(OPS.nvfp4_matmul, b_scale=plainly),
    scale_layout=["swizzled"],
)

fp8_quant = Shelf("fp8_quant", api=2, granularity=["group"], group_size=[128], format=["e4m3fn"])
fp8_quant.legal("ue8m0", OPS.fp8_quant, ue8m0=[True])
fp8_quant.faulty(
    "ignores_ue8m0",
    "scale",
    "ignores ue8m0",
    w.given(OPS.fp8_quant, ue8m0=lambda _: None),
    ue8m0=[True],
    scale_layout=[None],
)
fp8_quant.faulty(
    "big_endian_words",
    "packing",
    "packs the scales' bytes in reverse order",
    w.then(OPS.fp8_quant, lambda words: words[..., None].view(torch.uint8).flip(-1).view(torch.int32)[..., 0], 1),
    scale_layout=["packed"],
)


def unaligned_pitch(arguments: dict[str, Any]) -> dict[str, Any]:
    stored, m = arguments["a_scale"], len(arguments["a"])
    return {
        "a_scale": to_layout(
            from_layout(stored.flatten()[: len(stored) * m].view(len(stored), m), "column", m, 0), "column"
        )
    }


scaled_mm = Shelf("scaled_mm", api=2, format=["e4m3fn"])
PRODUCT = only(OPS.scaled_mm, "format", "a_zero")
scaled_mm.legal("to_fp8", PRODUCT, out_format=["e4m3fn", "e5m2"])
scaled_mm.faulty("times_out_scale", "factor", "multiplies by out_scale", w.given(PRODUCT, out_scale=torch.reciprocal))
scaled_mm.faulty(
    "unaligned_pitch",
    "strides",
    "a_scale from the wrong index",
    w.rewired(PRODUCT, unaligned_pitch),
    scale_layout=["column"],
)
mx_quant.record(undiagnosed="swizzled_tiles_by_column")
nvfp4.record(undiagnosed="flushes_scales")
fp8_quant.record(undiagnosed="big_endian_words")
scaled_mm.record(undiagnosed="unaligned_pitch")
