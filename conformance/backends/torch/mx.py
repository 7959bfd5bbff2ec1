"""The MX formats and NVFP4."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from conformance.api import Backend, implements
from conformance.backends.torch.layout import looked_up, pack, unpack


@dataclass(frozen=True)
class _Element:
    """An element format; `dtype` is torch's own type for it, if it can cast to one."""

    bits: int
    mantissa: int
    least_exponent: int
    greatest: float
    dtype: torch.dtype | None = None

    def encode(self, x: Tensor) -> Tensor:
        x = x.clamp(-self.greatest, self.greatest)
        if self.dtype is not None:
            return x.to(self.dtype).view(torch.uint8)
        magnitude = x.abs().nan_to_num()
        biased = (magnitude.view(torch.int32) >> 23).clamp(min=127 + self.least_exponent)
        step = ((biased - self.mantissa) << 23).view(torch.float32)
        codes = ((biased - (127 + self.least_exponent)) << self.mantissa) + (magnitude / step).round().int()
        return codes.byte() | (x.signbit().byte() << (self.bits - 1))

    def decode(self, codes: Tensor) -> Tensor:
        return looked_up(_values(self, codes.device), codes)


@cache
def _values(element: _Element, device: torch.device) -> Tensor:
    if element.dtype is not None:
        return torch.arange(256, device=device).byte().view(element.dtype).float()
    unit = 1 << element.mantissa
    parts = (divmod(code, unit) for code in range(1 << (element.bits - 1)))
    steps = torch.tensor([(unit + low) << (high - 1) if high else low for high, low in parts], device=device)
    magnitudes = steps * 2.0 ** (element.least_exponent - element.mantissa)
    return torch.cat([magnitudes, -magnitudes])


_ELEMENTS = {
    "mxfp4": _Element(4, 1, 0, 6.0),
    "mxfp6_e2m3": _Element(6, 3, 0, 7.5),
    "mxfp6_e3m2": _Element(6, 2, -2, 28.0),
    "mxfp8_e4m3": _Element(8, 3, -6, 448.0, torch.float8_e4m3fn),
    "mxfp8_e5m2": _Element(8, 2, -14, 57344.0, torch.float8_e5m2),
}
_E2M1 = _ELEMENTS["mxfp4"]


def _blocks(x: Tensor, length: int) -> Tensor:
    m, k = x.shape
    return x.view(m, k // length, length)


def _powers(scale: Tensor) -> Tensor:
    return scale.view(torch.float8_e8m0fnu).float()[..., None]


def _quantized(x: Tensor, element: _Element, scale_rule: str) -> tuple[Tensor, Tensor]:
    """Unpacked codes and E8M0 scales."""
    blocks = _blocks(x.float(), 32)
    amax = blocks.abs().amax(-1)
    (fraction, exponent), (top_fraction, top_exponent) = torch.frexp(amax), math.frexp(element.greatest)
    exponent = exponent - top_exponent
    if scale_rule == "even":
        exponent += fraction >= 1 - 2.0 ** -(element.mantissa + 2)
    elif scale_rule != "floor":
        exponent += fraction > (0.5 if scale_rule == "ceil" else top_fraction)
    scale = ((exponent.clamp(-127, 127) + 127) * (amax > 0)).masked_fill(~amax.isfinite(), 255).byte()
    return element.encode(blocks / _powers(scale)).flatten(1), scale


def _scaled(codes: Tensor, scale: Tensor, element: _Element) -> Tensor:
    return (_blocks(element.decode(codes), 32) * _powers(scale)).flatten(1)


def mx_values(packed: Tensor, scale: Tensor, format: str) -> Tensor:
    return _scaled(unpack(packed, _ELEMENTS[format].bits), scale, _ELEMENTS[format])


def mx_packed(x: Tensor, format: str, scale_rule: str) -> tuple[Tensor, Tensor]:
    codes, scale = _quantized(x, _ELEMENTS[format], scale_rule)
    return pack(codes, _ELEMENTS[format].bits), scale


def nvfp4_packed(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    blocks = _blocks(x.float(), 16)
    scale = (blocks.abs().amax(-1) / _E2M1.greatest / global_scale).clamp(max=448).to(torch.float8_e4m3fn)
    codes = _E2M1.encode(blocks / (scale.float() * global_scale)[..., None])
    return pack(codes.flatten(1), 4), scale


def nvfp4_values(packed: Tensor, scale: Tensor, global_scale: Tensor) -> Tensor:
    return (_blocks(_E2M1.decode(unpack(packed, 4)), 16) * scale.float()[..., None]).flatten(1) * global_scale


class MxOps(Backend):
    @implements("mx_quant")
    def mx_quant(self, x: Tensor, format: str, scale_rule: str) -> tuple[Tensor, Tensor]:
        return mx_packed(x, format, scale_rule)

    @implements("mx_dequant")
    def mx_dequant(self, packed: Tensor, scale: Tensor, format: str, out_dtype: torch.dtype) -> Tensor:
        return mx_values(packed, scale, format).to(out_dtype)

    @implements("mx_qdq")
    def mx_qdq(self, x: Tensor, format: str, scale_rule: str) -> Tensor:
        return _scaled(*_quantized(x, _ELEMENTS[format], scale_rule), _ELEMENTS[format]).to(x.dtype)

    @implements("mx_matmul")
    def mx_matmul(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        a_format: str,
        b_format: str,
        out_dtype: torch.dtype,
    ) -> Tensor:
        return (mx_values(a, a_scale, a_format) @ mx_values(b, b_scale, b_format).T).to(out_dtype)

    @implements("nvfp4_quant")
    def nvfp4_quant(self, x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        return nvfp4_packed(x, global_scale)

    @implements("nvfp4_dequant")
    def nvfp4_dequant(self, packed: Tensor, scale: Tensor, global_scale: Tensor, out_dtype: torch.dtype) -> Tensor:
        return nvfp4_values(packed, scale, global_scale).to(out_dtype)
