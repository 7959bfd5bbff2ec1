"""MLX on the CPU: its quantizers, decoders and quantized products."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from conformance.api import Backend, Numerics, implements
from conformance.backends.libraries import extra, implements_each, require

Array = NDArray[Any]

_MX = {"mxfp4": "mxfp4", "mxfp8_e4m3": "mxfp8"}
_AFFINE: dict[str, Any] = {
    "format": [f"affine{bits}" for bits in (2, 3, 4, 5, 6, 8)],
    "group_size": [32, 64, 128],
    "where": "n > 0 and k % 32 == 0 and k % group_size == 0",
}
_IN_DTYPE = Numerics(intermediates="input")
_LINEAR = Numerics(intermediates="input", bias_after_rounding=True)
# Its global scale is the tensor's amax: the greatest element times the greatest block scale times ours.
_NVFP4_RANGE = 6 * 448


def _mode(format: str, group_size: int | None = None) -> dict[str, Any]:
    if format.startswith("affine"):
        return {"mode": "affine", "bits": int(format.removeprefix("affine")), "group_size": group_size or 32}
    return {"mode": _MX.get(format, format)}


class Mlx(Backend):
    name = "mlx"
    api = 2
    arrays = "numpy"
    staged = True

    def setup(self) -> None:
        self.mx = require("mlx.core", extra("mlx"))
        self.mx.set_default_device(self.mx.cpu)

    def describe(self) -> Mapping[str, str]:
        return {"library": f"mlx {metadata.version('mlx')}"}

    def _put(self, array: Array | None) -> Any:
        """MLX holds FP8 as bytes, and takes bfloat16 from numpy only as bits."""
        if array is None:
            return None
        bits = self.mx.array(np.ascontiguousarray(array).view(f"uint{8 * array.itemsize}"))
        return bits if array.itemsize == 1 else bits.view(getattr(self.mx, array.dtype.name))

    def _words(self, packed: Array) -> Any:
        return self._put(np.ascontiguousarray(packed).view(np.uint32))

    def _get(self, array: Any) -> Array:
        if array.dtype == self.mx.bfloat16:
            return np.array(array.view(self.mx.uint16)).view(ml_dtypes.bfloat16)
        return np.array(array)

    def _amax(self, global_scale: Array | None) -> Any:
        return None if global_scale is None else self.mx.array(global_scale.item() * _NVFP4_RANGE)

    @implements("mx_quant", format=list(_MX), scale_rule=["rceil"], where="m > 0")
    def mx_quant(self, x: Array, format: str) -> tuple[Array, Array]:
        packed, scale = self.mx.quantize(self._put(x), **_mode(format))
        return self._get(packed).view(np.uint8), self._get(scale)

    @implements("nvfp4_quant", numerics=_IN_DTYPE, where="m > 0")
    def nvfp4_quant(self, x: Array, global_scale: Array) -> tuple[Array, Array]:
        packed, scale = self.mx.quantize(self._put(x), mode="nvfp4", global_scale=self._amax(global_scale))
        return self._get(packed).view(np.uint8), self._get(scale).view(ml_dtypes.float8_e4m3fn)

    @implements_each(
        "weight_dequant", [{**_AFFINE, "numerics": _IN_DTYPE}, {"format": [*_MX, "nvfp4"], "where": "n > 0"}]
    )
    def dequantize(
        self,
        weight: Array,
        scale: Array,
        format: str,
        out_dtype: np.dtype[Any],
        offset: Array | None = None,
        global_scale: Array | None = None,
        group_size: int | None = None,
    ) -> Array:
        operands = self.load(weight, scale, offset)["layer"]
        options = {"global_scale": self._amax(global_scale), "dtype": getattr(self.mx, np.dtype(out_dtype).name)}
        return self._get(self.mx.dequantize(*operands, **options, **_mode(format, group_size)))

    @implements("mx_dequant", format=list(_MX), where="m > 0")
    def mx_dequant(self, packed: Array, scale: Array, format: str, out_dtype: np.dtype[Any]) -> Array:
        return self.dequantize(packed, scale, format, out_dtype)

    @implements("nvfp4_dequant", where="m > 0")
    def nvfp4_dequant(self, packed: Array, scale: Array, global_scale: Array, out_dtype: np.dtype[Any]) -> Array:
        return self.dequantize(packed, scale, "nvfp4", out_dtype, global_scale=global_scale)

    def load(self, weight: Array, scale: Array, offset: Array | None) -> dict[str, Any]:
        layer = self._words(weight), self._put(scale), self._put(offset)
        self.mx.eval(layer)
        return {"layer": layer}

    @implements_each(
        "weight_matmul",
        [
            {**claims, "numerics": _LINEAR, "prepare": "load"}
            for claims in (_AFFINE, {"format": list(_MX)}, {"format": ["nvfp4"], "dtype": ["float32", "bfloat16"]})
        ],
    )
    def quantized_matmul(
        self,
        x: Array,
        layer: tuple[Any, ...],
        format: str,
        global_scale: Array | None,
        bias: Array | None,
        group_size: int | None,
    ) -> Array:
        """The kernel takes no global scale and no bias. Without the first, its result is too large for float16."""
        out = self.mx.quantized_matmul(self._put(x), *layer, **_mode(format, group_size))
        if global_scale is not None:
            out = (out * self._put(global_scale)).astype(out.dtype)
        return self._get(out if bias is None else out + self._put(bias))

    def load_q4_1(self, blocks: Array) -> dict[str, Any]:
        """A Q4_1 block is an affine group: a scale, an offset, and 32 codes with the first 16 in the low nibbles."""
        split = blocks.reshape(*blocks.shape[:2], -1, 20)
        header, nibbles = split[..., :4].copy().view(np.float16), split[..., 4:]
        codes = np.concatenate([nibbles & 15, nibbles >> 4], -1).reshape(*blocks.shape[:2], -1)
        return self.load(codes[..., ::2] | codes[..., 1::2] << 4, header[..., 0], header[..., 1])

    @implements(
        "gguf_expert_matmul", qtype=["Q4_1"], dtype=["float32", "float16"], numerics=_IN_DTYPE, prepare="load_q4_1"
    )
    def gather_qmm(self, x: Array, layer: tuple[Any, ...], topk_ids: Array, per_choice: bool | None) -> Array:
        rows = self._put(x[:, :, None] if per_choice else x[:, None, None])
        out = self.mx.gather_qmm(rows, *layer, rhs_indices=self._put(topk_ids), **_mode("affine4", 32))
        return self._get(out.squeeze(2))
