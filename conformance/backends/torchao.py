"""torchao's quantization primitives, with their default settings."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.libraries import extra, implements_each, require
from conformance.backends.torch.layout import pack, unpack

_ELEMENTS: dict[str, tuple[torch.dtype | str, int]] = {
    "mxfp4": (torch.float4_e2m1fn_x2, 4),
    "mxfp6_e2m3": ("fp6_e2m3", 6),
    "mxfp6_e3m2": ("fp6_e3m2", 6),
    "mxfp8_e4m3": (torch.float8_e4m3fn, 8),
    "mxfp8_e5m2": (torch.float8_e5m2, 8),
}
_DENSE: dict[str, Any] = {"where": "m > 0", "layouts": ["unaligned"]}
_BLOCKED: dict[str, Any] = {"dtype": ["bfloat16", "float32"], **_DENSE}
# FP8's groups must divide the matrix.
_FP8_GROUPS = [
    {**_DENSE, "granularity": ["tensor", "token"]},
    {**_DENSE, "granularity": ["group"], "where": "m > 0 and k % group_size == 0"},
    {**_DENSE, "granularity": ["block"], "where": "m > 0 and m % group_size == 0 and k % group_size == 0"},
]
# Scales are computed in the input's dtype. Integer ones are no less than its least normal number.
_DTYPES = {name: torch.finfo(getattr(torch, name)).tiny for name in ("float32", "float16", "bfloat16")}
_FP8 = [{**each, "dtype": [name], "numerics": Numerics(intermediates=name)} for name in _DTYPES for each in _FP8_GROUPS]
_INTEGER = [
    {**_DENSE, "dtype": [name], "numerics": Numerics(intermediates=name, min_scale=least, full_range=True)}
    for name, least in _DTYPES.items()
]


def _block(x: Tensor, granularity: str, group_size: int | None = None) -> list[int]:
    width = group_size or x.shape[1]
    return [{"tensor": len(x), "block": width}.get(granularity, 1), width]


def _padded(scale: Tensor, rows: int, scale_layout: str | None) -> Tensor:
    """Swizzled scales in the shape of their padded matrix; torchao shapes each tile as 32 × 16."""
    return scale.view(rows + -rows % 128, -1) if scale_layout else scale


class Torchao(Backend):
    name = "torchao"
    api = 2

    def setup(self) -> None:
        self.affine = require("torchao.quantization.quant_primitives", extra("torchao"))
        self.mx = require("torchao.prototype.mx_formats.mx_tensor", extra("torchao"))
        self.nvfp4 = require("torchao.prototype.mx_formats.nvfp4_tensor", extra("torchao"))

    def describe(self) -> Mapping[str, str]:
        return {"library": f"torchao {metadata.version('torchao')}"}

    @implements_each("fp8_quant", _FP8)
    def fp8_quant(
        self,
        x: Tensor,
        format: str,
        granularity: str,
        scale: Tensor | None,
        group_size: int | None,
        scale_ub: float | None,
    ) -> tuple[Tensor, Tensor]:
        dtype = getattr(torch, f"float8_{format}")
        if scale is None:
            scale = self.affine._choose_scale_float8(x, _block(x, granularity, group_size), dtype, hp_value_ub=scale_ub)
        return self.affine._quantize_affine_float8(x, scale, dtype), scale

    @implements_each("fp8_dequant", _FP8_GROUPS)
    def fp8_dequant(self, q: Tensor, scale: Tensor, group_size: int | None, out_dtype: torch.dtype) -> Tensor:
        """The groups follow from the scale's shape."""
        return self.affine._dequantize_affine_float8(q, scale, out_dtype)

    def _integers(
        self,
        x: Tensor,
        block: list[int],
        limits: tuple[int, int],
        symmetric: bool,
        scale: Tensor | None = None,
        zero_point: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        if scale is None:
            mapping = self.affine.MappingType["SYMMETRIC" if symmetric else "ASYMMETRIC"]
            scale, zero_point = self.affine.choose_qparams_affine(
                x, mapping, block, torch.int8, *limits, scale_dtype=torch.float32, keepdim=True
            )
        zero_point = torch.zeros_like(scale, dtype=torch.int32) if zero_point is None else zero_point
        q = self.affine.quantize_affine(x, block, scale, zero_point, torch.int8, *limits)
        return (q, scale) if symmetric else (q, scale, zero_point)

    @implements_each("int8_quant", _INTEGER)
    def int8_quant(
        self, x: Tensor, granularity: str, scheme: str, scale: Tensor | None, zero_point: Tensor | None
    ) -> tuple[Tensor, ...]:
        return self._integers(x, _block(x, granularity), (-128, 127), scheme == "symmetric", scale, zero_point)

    @implements_each("int4_quant", _INTEGER)
    def int4_quant(self, x: Tensor, format: str, group_size: int) -> tuple[Tensor, ...]:
        q, *parameters = self._integers(x, [1, group_size], (-8, 7) if format == "int4" else (0, 15), format == "int4")
        return pack(q & 15, 4), *parameters

    @implements("int4_dequant", **_DENSE)
    def int4_dequant(
        self, packed: Tensor, scale: Tensor, group_size: int, out_dtype: torch.dtype, zero_point: Tensor | None
    ) -> Tensor:
        nibbles = unpack(packed, 4).to(torch.int8)
        q = (nibbles ^ 8) - 8 if zero_point is None else nibbles
        return self.affine.dequantize_affine(q, [1, group_size], scale, zero_point, torch.int8, output_dtype=out_dtype)

    def _to_mx(self, x: Tensor, format: str, scale_rule: str, swizzled: bool = False) -> tuple[Tensor, Tensor]:
        scale, codes = self.mx.to_mx(x, _ELEMENTS[format][0], 32, self.mx.ScaleCalculationMode(scale_rule), swizzled)
        return codes, scale

    @implements("mx_quant", **_BLOCKED)
    def mx_quant(self, x: Tensor, format: str, scale_rule: str, scale_layout: str | None) -> tuple[Tensor, Tensor]:
        codes, scale = (part.view(torch.uint8) for part in self._to_mx(x, format, scale_rule, bool(scale_layout)))
        return pack(codes, 6) if _ELEMENTS[format][1] == 6 else codes, _padded(scale, len(x), scale_layout)

    @implements("mx_qdq", **_BLOCKED)
    def mx_qdq(self, x: Tensor, format: str, scale_rule: str) -> Tensor:
        return self.mx.to_dtype(*self._to_mx(x, format, scale_rule), _ELEMENTS[format][0], 32, x.dtype)

    @implements("mx_dequant", **_DENSE)
    def mx_dequant(
        self, packed: Tensor, scale: Tensor, format: str, out_dtype: torch.dtype, scale_layout: str | None
    ) -> Tensor:
        element, bits = _ELEMENTS[format]
        codes = unpack(packed, 6).byte() if isinstance(element, str) else packed.view(element) if bits == 8 else packed
        if scale_layout:
            scale = self.mx.from_blocked(scale, len(packed), packed.shape[1] // (4 * bits))
        return self.mx.to_dtype(codes, scale.view(torch.float8_e8m0fnu), element, 32, out_dtype)

    @implements("nvfp4_quant", numerics=Numerics(min_scale=torch.finfo(torch.float8_e4m3fn).tiny), **_BLOCKED)
    def nvfp4_quant(self, x: Tensor, global_scale: Tensor, scale_layout: str | None) -> tuple[Tensor, Tensor]:
        q = self.nvfp4.NVFP4Tensor.to_nvfp4(x, 16, global_scale.reshape(()), is_swizzled_scales=bool(scale_layout))
        return q.qdata, _padded(q.scale, len(x), scale_layout)

    def _nvfp4(
        self, packed: Tensor, scale: Tensor, global_scale: Tensor, dtype: torch.dtype, layout: str | None
    ) -> Any:
        return self.nvfp4.NVFP4Tensor(
            packed, scale, 16, dtype, global_scale.reshape(()), is_swizzled_scales=bool(layout)
        )

    @implements("nvfp4_dequant", **_DENSE)
    def nvfp4_dequant(
        self, packed: Tensor, scale: Tensor, global_scale: Tensor, out_dtype: torch.dtype, scale_layout: str | None
    ) -> Tensor:
        return self._nvfp4(packed, scale, global_scale, out_dtype, scale_layout).dequantize(out_dtype)

    @implements("nvfp4_matmul", numerics=Numerics(intermediates="input"), **_DENSE)
    def nvfp4_matmul(
        self,
        a: Tensor,
        a_scale: Tensor,
        a_global_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        b_global_scale: Tensor,
        out_dtype: torch.dtype,
        bias: Tensor | None,
        scale_layout: str | None,
    ) -> Tensor:
        """The emulated product, which dequantizes both operands to `out_dtype`."""
        left = self._nvfp4(a, a_scale, a_global_scale, out_dtype, scale_layout)
        right = self._nvfp4(b, b_scale, b_global_scale, out_dtype, scale_layout).t()
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
