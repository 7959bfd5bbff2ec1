"""compressed-tensors: the quantizers that write its checkpoints, and the decompressors that read them."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.api import Backend, Numerics, implements
from conformance.backends.libraries import extra, implements_each, require
from conformance.backends.torch.layout import pack, tiles

# By format: the preset scheme, and the compressor.
_BLOCK_FORMATS = {
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized"),
    "mxfp6_e2m3": ("MXFP6A16", "mxfp6-pack-quantized"),
    "mxfp8_e4m3": ("MXFP8A16", "mxfp8-quantized"),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized"),
}
_MX = ["mxfp4", "mxfp6_e2m3", "mxfp8_e4m3"]
_MX_RULES: list[dict[str, Any]] = [
    {"format": ["mxfp4", "mxfp6_e2m3"], "scale_rule": ["even"], "where": "m > 0"},
    {"format": ["mxfp8_e4m3"], "scale_rule": ["even"], "where": "m > 0", "numerics": Numerics(amax_bits=1)},
]
# Its groups must divide a row; its blocks need not.
_FP8 = [
    {"format": ["e4m3fn"], "granularity": ["tensor", "token", "block"], "where": "m > 0"},
    {"format": ["e4m3fn"], "granularity": ["group"], "where": "m > 0 and k % group_size == 0"},
]
_IN_DTYPE = Numerics(intermediates="input")
_INTEGER = Numerics(intermediates="input", full_range=True, zero_point_first=True)
_PACKED = [name for bits in range(2, 9) for name in (f"uint{bits}", f"uint{bits}b{1 << bits - 1}")]


def _strategy(granularity: str, group_size: int | None) -> dict[str, Any]:
    if granularity == "block":
        return {"strategy": "block", "block_structure": [group_size, group_size]}
    return {"strategy": "channel" if granularity == "token" else granularity, "group_size": group_size}


class CompressedTensors(Backend):
    name = "compressed-tensors"
    api = 2

    def setup(self) -> None:
        self.quantization = require("compressed_tensors.quantization", extra("compressed-tensors"))
        self.compressors = require("compressed_tensors.compressors", extra("compressed-tensors"))

    def describe(self) -> Mapping[str, str]:
        return {"library": f"compressed-tensors {metadata.version('compressed-tensors')}"}

    def _scheme(self, bits: int, kind: str, granularity: str, group_size: int | None, symmetric: bool = True) -> Any:
        weights = {"num_bits": bits, "type": kind, "symmetric": symmetric, **_strategy(granularity, group_size)}
        return self.quantization.QuantizationScheme(targets=["Linear"], weights=weights)

    def _compressor(self, name: str) -> Any:
        return self.compressors.BaseCompressor.get_value_from_registry(name)

    def _preset(self, format: str) -> tuple[Any, Any]:
        preset, compressor = _BLOCK_FORMATS[format]
        return self.quantization.preset_name_to_scheme(preset, ["Linear"]), self._compressor(compressor)

    def _calibrated(self, x: Tensor, args: Any, global_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Scales and zero points from the range of each group. The observers that find it are llm-compressor's."""
        granularity = args.strategy.replace("tensor_group", "group")
        groups = tiles(x, granularity, args.block_structure[0] if args.block_structure else args.group_size)
        low, high = groups.amin((1, 3)).to(x.dtype), groups.amax((1, 3)).to(x.dtype)
        return self.quantization.utils.calculate_qparams(low, high, args, global_scale)

    def _quantized(self, x: Tensor, scheme: Any, scale: Tensor | None, zero_point: Tensor | None) -> tuple[Any, ...]:
        if scale is None:
            scale, zero_point = self._calibrated(x, scheme.weights)
        state = {"weight": x, "weight_scale": scale, "weight_zero_point": zero_point}
        return self._compressor("naive-quantized").compress(state, scheme)["weight"], scale.float(), zero_point

    @implements_each("fp8_quant", [{**each, "numerics": _IN_DTYPE} for each in _FP8])
    def fp8_quant(self, x: Tensor, granularity: str, scale: Tensor | None, group_size: int | None) -> tuple[Any, ...]:
        return self._quantized(x, self._scheme(8, "float", granularity, group_size), scale, None)[:2]

    @implements_each("fp8_dequant", [{**each, "out_dtype": ["float32"]} for each in _FP8])
    def fp8_dequant(self, q: Tensor, scale: Tensor, granularity: str, group_size: int | None) -> Tensor:
        """A weight is decompressed to the dtype of its scales."""
        scheme = self._scheme(8, "float", granularity, group_size)
        return self._compressor("naive-quantized").decompress({"weight": q, "weight_scale": scale}, scheme)["weight"]

    @implements("int8_quant", numerics=_INTEGER, where="m > 0")
    def int8_quant(
        self, x: Tensor, scheme: str, granularity: str, scale: Tensor | None, zero_point: Tensor | None
    ) -> tuple[Tensor, ...]:
        symmetric = scheme == "symmetric"
        q, scale, zero = self._quantized(x, self._scheme(8, "int", granularity, None, symmetric), scale, zero_point)
        return (q, scale) if symmetric else (q, scale, zero.int())

    @implements("int4_quant", numerics=_INTEGER, where="m > 0")
    def int4_quant(self, x: Tensor, format: str, group_size: int) -> tuple[Tensor, ...]:
        """Its codes and zero points are signed."""
        q, scale, zero = self._quantized(x, self._scheme(4, "int", "group", group_size, format == "int4"), None, None)
        return (pack(q & 15, 4), scale) if format == "int4" else (pack(q + 8, 4), scale, zero.int() + 8)

    @implements("weight_dequant", format=_PACKED, where="n > 0 and k % group_size == 0")
    def unpack(
        self, weight: Tensor, scale: Tensor, format: str, zero_point: Tensor | None, group_size: int | None
    ) -> Tensor:
        bits = int(format[4])
        state = {
            "weight_packed": F.pad(weight, (0, -weight.shape[1] % 4)).contiguous().view(torch.int32),
            "weight_scale": scale,
            "weight_shape": torch.tensor([len(weight), weight.shape[1] * 8 // bits]),
        }
        if zero_point is not None:
            signed = (zero_point - (1 << bits - 1)).to(torch.int8)
            state["weight_zero_point"] = self.compressors.pack_to_int32(signed, bits, packed_dim=0)
        scheme = self._scheme(bits, "int", "group" if group_size else "channel", group_size, zero_point is None)
        return self._compressor("pack-quantized").decompress(state, scheme)["weight"]

    def _compressed(self, x: Tensor, format: str, inverse: Tensor | None = None) -> tuple[Tensor, Tensor]:
        scheme, compressor = self._preset(format)
        scale, _ = self._calibrated(x, scheme.weights, inverse)
        state = compressor.compress({"weight": x, "weight_scale": scale, "weight_global_scale": inverse}, scheme)
        return state["weight" if format == "mxfp8_e4m3" else "weight_packed"].view(torch.uint8), state["weight_scale"]

    @implements_each("mx_quant", _MX_RULES)
    def mx_quant(self, x: Tensor, format: str) -> tuple[Tensor, Tensor]:
        return self._compressed(x, format)

    @implements_each("mx_qdq", _MX_RULES)
    def mx_qdq(self, x: Tensor, format: str) -> Tensor:
        args = self._preset(format)[0].weights
        return self.quantization.fake_quantize(x, *self._calibrated(x, args), args)

    @implements("nvfp4_quant", numerics=Numerics(intermediates="input", zero_scale=0.125), where="m > 0")
    def nvfp4_quant(self, x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Its global scale is the inverse of ours."""
        return self._compressed(x, "nvfp4", 1 / global_scale.flatten())

    def _decompressed(self, packed: Tensor, scale: Tensor, format: str, inverse: Tensor | None = None) -> Tensor:
        scheme, compressor = self._preset(format)
        codes = {"weight": packed.view(torch.float8_e4m3fn)} if format == "mxfp8_e4m3" else {"weight_packed": packed}
        return compressor.decompress({**codes, "weight_scale": scale, "weight_global_scale": inverse}, scheme)["weight"]

    @implements("mx_dequant", format=_MX, out_dtype=["bfloat16"], where="m > 0")
    def mx_dequant(self, packed: Tensor, scale: Tensor, format: str) -> Tensor:
        return self._decompressed(packed, scale, format)

    @implements("nvfp4_dequant", out_dtype=["bfloat16"], where="m > 0")
    def nvfp4_dequant(self, packed: Tensor, scale: Tensor, global_scale: Tensor) -> Tensor:
        return self._decompressed(packed, scale, "nvfp4", 1 / global_scale.flatten())
