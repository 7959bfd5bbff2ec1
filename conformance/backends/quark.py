"""amd-quark: the observers and exporters that make its checkpoints, and its fused MXFP4 kernels."""

import os
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.libraries import extra, implements_each, require
from conformance.backends.torch.layout import pack, unpack

_CPU = torch.device("cpu")
_PACKED = ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2"]
_RULES = ["floor", "even", "ceil"]
_FP8: dict[str, Any] = {"format": ["e4m3fn", "e5m2"]}
_EPS = torch.finfo(torch.float32).eps
# Quark keeps its scales, and divides, in the input's dtype. `_EPS` is the floor of an integer scale.
_DTYPES = ("float32", "float16", "bfloat16")
_FP8_NUMERICS = {name: Numerics(intermediates=name) for name in _DTYPES}
_INTEGER_NUMERICS = {name: Numerics(intermediates=name, min_scale=_EPS, full_range=True) for name in _DTYPES}


def _by_dtype(numerics: Mapping[str, Numerics], **claims: Any) -> list[dict[str, Any]]:
    return [{"dtype": [name], "numerics": each, "where": "m > 0", **claims} for name, each in numerics.items()]


class _Library(Backend):
    env = {"QUARK_DISABLE_COMPILE": "1"}

    def setup(self) -> None:
        # The first import builds an extension with ninja, which is installed beside the interpreter.
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
        self.kernel = require("quark.torch.kernel", extra("quark"))

    def describe(self) -> Mapping[str, str]:
        return {"library": f"amd-quark {metadata.version('amd-quark')}"}


class Quark(_Library):
    name = "quark"

    def _spec(self, name: str, **options: Any) -> Any:
        from quark.torch.quantization.config import config

        return getattr(config, f"{name}Spec")(is_dynamic=False, **options).to_quantization_spec()

    def _fp8_spec(self, format: str, granularity: str) -> Any:
        if granularity == "tensor":
            return self._spec(f"FP8{format[:4].upper()}PerTensor", observer_method="min_max")
        return self._spec(f"FP8{format[:4].upper()}PerChannel", ch_axis=0)

    def _mx_spec(self, format: str, scale_rule: str = "even") -> Any:
        return self._spec(f"OCP_{format.upper().replace('_', '')}", ch_axis=-1, scale_calculation_mode=scale_rule)

    def _nvfp4_specs(self) -> list[Any]:
        blocks = self._spec("FP4PerGroup", ch_axis=-1, group_size=16, scale_type="float32")
        scales = self._spec("FP8E4M3PerTensor", scale_type="float32")
        scales.is_scale_quant = True
        return [blocks, scales]

    def _quantizer(self, spec: Any) -> Any:
        from quark.torch.quantization.tensor_quantize import FakeQuantizeBase

        return FakeQuantizeBase.get_fake_quantize(spec, _CPU)

    def _calibrated(self, spec: Any, x: Tensor, scale: Tensor | None = None) -> Any:
        quantizer = self._quantizer(spec)
        if scale is None:
            quantizer.observe(x)
        else:
            quantizer.scale = scale.reshape(()) if spec.ch_axis is None else scale.flatten()
        return quantizer

    def _exporter(self, spec: Any, quantizer: Any, dtype: torch.dtype) -> Any:
        """What writes a checkpoint's tensors or, without a quantizer, reads them."""
        from quark.torch.export.nn.modules.realquantizer import get_real_quantizer

        return get_real_quantizer(spec, quantizer, reorder=False, real_quantized=True, float_dtype=dtype, device=_CPU)

    def _loaded(self, spec: Any, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        loader = self._exporter(spec, None, dtype)
        loader.scale = scale
        return loader(codes).to(dtype)

    @implements_each("fp8_quant", _by_dtype(_FP8_NUMERICS, granularity=["tensor", "token"], **_FP8))
    def fp8_quant(self, x: Tensor, format: str, granularity: str, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        spec = self._fp8_spec(format, granularity)
        exporter = self._exporter(spec, self._calibrated(spec, x, scale), x.dtype)
        return exporter.to_real_quantize_params(x), exporter.scale.float().reshape(-1, 1)

    @implements("fp8_dequant", granularity=["tensor", "token"], where="m > 0", **_FP8)
    def fp8_dequant(self, q: Tensor, scale: Tensor, format: str, granularity: str, out_dtype: torch.dtype) -> Tensor:
        return self._loaded(self._fp8_spec(format, granularity), q, scale.flatten(), out_dtype)

    @implements_each("int8_quant", _by_dtype(_INTEGER_NUMERICS))
    def int8_quant(
        self, x: Tensor, granularity: str, scheme: str, scale: Tensor | None, zero_point: Tensor | None
    ) -> tuple[Tensor, ...]:
        name, axis = ("Int8PerTensor", {}) if granularity == "tensor" else ("Int8PerChannel", {"ch_axis": 0})
        spec = self._spec(name, symmetric=scheme == "symmetric", **axis)
        quantizer = self._calibrated(spec, x, scale)
        if scale is not None:
            given = torch.zeros_like(scale, dtype=torch.int32) if zero_point is None else zero_point
            quantizer.zero_point = given.reshape(quantizer.scale.shape)
        exporter = self._exporter(spec, quantizer, x.dtype)
        results = exporter.to_real_quantize_params(x), exporter.scale.float().reshape(-1, 1)
        return results if scheme == "symmetric" else (*results, exporter.zero_point.reshape(-1, 1))

    @implements_each("int4_quant", _by_dtype(_INTEGER_NUMERICS))
    def int4_quant(self, x: Tensor, format: str, group_size: int) -> tuple[Tensor, ...]:
        spec = self._spec(f"{format.capitalize()}PerGroup", ch_axis=-1, group_size=group_size)
        fitted = self._calibrated(spec, x)
        codes = self.kernel.scaled_real_quantize(
            *(format, x, fitted.scale, fitted.zero_point, -1, group_size),
            *(fitted.quant_min, fitted.quant_max, fitted.round_method, "per_group"),
        )
        results = pack(codes & 15, 4), fitted.scale.float()
        return results if format == "int4" else (*results, fitted.zero_point.int())

    @implements("int4_dequant", where="m > 0")
    def int4_dequant(
        self,
        packed: Tensor,
        scale: Tensor,
        format: str,
        group_size: int,
        out_dtype: torch.dtype,
        zero_point: Tensor | None,
    ) -> Tensor:
        codes = unpack(packed, 4).to(torch.int8)
        if zero_point is None:
            codes, zero_point = (codes ^ 8) - 8, torch.zeros_like(scale, dtype=torch.int32)
        return self.kernel.dequantize(format, codes, scale, zero_point, -1, group_size, "per_group").to(out_dtype)

    @implements("mx_quant", format=_PACKED, scale_rule=_RULES, where="m > 0")
    def mx_quant(self, x: Tensor, format: str, scale_rule: str) -> tuple[Tensor, Tensor]:
        spec = self._mx_spec(format, scale_rule)
        exporter = self._exporter(spec, self._calibrated(spec, x), x.dtype)
        packed = exporter.to_real_quantize_params(x)
        exporter.maybe_convert_and_transpose_scale()
        return packed, exporter.scale

    @implements("mx_qdq", scale_rule=_RULES, where="m > 0")
    def mx_qdq(self, x: Tensor, format: str, scale_rule: str) -> Tensor:
        return self._quantizer(self._mx_spec(format, scale_rule))(x)

    @implements("mx_dequant", format=_PACKED, where="m > 0")
    def mx_dequant(self, packed: Tensor, scale: Tensor, format: str, out_dtype: torch.dtype) -> Tensor:
        return self._loaded(self._mx_spec(format), packed, scale, out_dtype)

    @implements("nvfp4_quant", where="m > 0")
    def nvfp4_quant(self, x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        specs = self._nvfp4_specs()
        quantizer = self._quantizer(specs)
        quantizer[0].observe(x)
        quantizer[1].scale = global_scale.reshape(())
        exporter = self._exporter(specs, quantizer, x.dtype)
        packed = exporter.to_real_quantize_params(x)
        exporter.maybe_convert_and_transpose_scale()
        return packed, exporter[0].scale

    @implements("nvfp4_dequant", where="m > 0")
    def nvfp4_dequant(self, packed: Tensor, scale: Tensor, global_scale: Tensor, out_dtype: torch.dtype) -> Tensor:
        loader = self._exporter(self._nvfp4_specs(), None, out_dtype)
        loader[0].scale, loader[1].scale = scale, global_scale.reshape(())
        return loader(packed).to(out_dtype)


_FUSED: dict[str, Any] = {"format": ["mxfp4"], "layouts": ["contiguous"]}


class QuarkCuda(_Library):
    name = "quark-cuda"
    device = "cuda"

    @implements(
        "mx_qdq", scale_rule=["even"], dtype=["float16", "bfloat16"], where="m > 0 and m * k % 64 == 0", **_FUSED
    )
    def qdq_mxfp4(self, x: Tensor) -> Tensor:
        return self.kernel.mx.qdq_mxfp4_hip(x, "even")

    @implements("mx_dequant", out_dtype=["float16", "bfloat16"], where="m > 0 and m * k % 512 == 0", **_FUSED)
    def dq_mxfp4(self, packed: Tensor, scale: Tensor, out_dtype: torch.dtype) -> Tensor:
        return self.kernel.mx.dq_mxfp4_hip(packed, scale, out_dtype)
