"""The faults of MLX, compressed-tensors and bitsandbytes in docs/findings.md, with the library called directly.

Each test asserts the wrong value that the named release gives, and is skipped under any other release.
"""

import math

import pytest
import torch
from adapters.test_findings_cpu import WIDE_RANGE, block, e8m0, half_then_zeros, release


@release("mlx", "0.32.5")
class TestMlx:
    @pytest.fixture
    def mx(self):
        mx = pytest.importorskip("mlx.core")
        with mx.stream(mx.cpu):
            yield mx

    def round_trip(self, mx, value, dtype, mode):
        """The scale's code, and what becomes of the value."""
        packed, scale = mx.quantize(mx.array([[value] + [0.0] * 31], dtype), mode=mode)
        return scale.item(), mx.dequantize(packed, scale, mode=mode, dtype=mx.float32)[0, 0].item()

    def test_the_exponent_wraps_around(self, mx):
        assert self.round_trip(mx, 2.0**-125, mx.float32, "mxfp4") == (0, 2.0**-125)
        code, value = self.round_trip(mx, 2.0**-126, mx.float32, "mxfp4")
        assert code == 255 and math.isnan(value)
        assert self.round_trip(mx, 2.0**-127, mx.float32, "mxfp4") == (254, math.inf)

    def test_a_small_float16_block_is_lost_or_clipped(self, mx):
        assert self.round_trip(mx, 2.0**-17, mx.float32, "mxfp8") == (127 - 25, 2.0**-17)
        assert self.round_trip(mx, 2.0**-17, mx.float16, "mxfp8") == (0, 0)
        assert self.round_trip(mx, 15 * 2.0**-24, mx.float16, "mxfp4") == (127 - 23, 12 * 2.0**-24)

    def test_the_scale_is_cast_to_float16(self, mx):
        packed, scale = mx.array([[1, 0, 0, 0]], mx.uint32), mx.array([[127 + 16]], mx.uint8)
        half, zero = mx.dequantize(packed, scale, mode="mxfp4", dtype=mx.float16)[0, :2].tolist()
        assert half == math.inf and math.isnan(zero)

    def test_the_dtype_is_ignored_under_a_global_scale(self, mx):
        q = mx.quantize(mx.ones((1, 32)), mode="nvfp4")
        assert mx.dequantize(*q, mode="nvfp4", dtype=mx.bfloat16).dtype == mx.bfloat16
        assert mx.dequantize(*q, mode="nvfp4", dtype=mx.bfloat16, global_scale=mx.array(1.0)).dtype == mx.float32

    def test_an_odd_number_of_blocks_is_refused(self, mx):
        packed, scale = mx.quantize(mx.ones((2, 16)), mode="nvfp4")
        with pytest.raises(ValueError, match="Cannot reshape"):
            mx.quantize(mx.ones((1, 16)), mode="nvfp4")
        with pytest.raises(ValueError, match="Cannot reshape"):
            mx.dequantize(packed[:1], scale[:1], mode="nvfp4")


@release("compressed-tensors", "0.21.0")
class TestCompressedTensors:
    @pytest.fixture
    def ct(self):
        return pytest.importorskip("compressed_tensors")

    def mxfp4(self, ct):
        return ct.quantization.preset_name_to_scheme("MXFP4A16", ["Linear"])

    def scale_and_fake_quantized(self, ct, x):
        args = self.mxfp4(ct).weights
        scale, zero = ct.quantization.utils.calculate_qparams(x.amin(1, True), x.amax(1, True), args)
        return scale, ct.quantization.fake_quantize(x, scale, zero, args)

    @pytest.mark.parametrize("x", [block(57344.0, dtype=torch.float16), block(1.75 * 2.0**127)])
    def test_the_greatest_blocks_get_a_scale_of_inf(self, ct, x):
        scale, values = self.scale_and_fake_quantized(ct, x)
        assert scale.item() == math.inf and values.isnan().all()
        stored = ct.compressors.MXFP4PackedCompressor.compress({"weight": x, "weight_scale": scale}, self.mxfp4(ct))
        assert stored["weight_scale"].item() == 127

    def test_a_subnormal_float16_block_is_lost(self, ct):
        scale, values = self.scale_and_fake_quantized(ct, block(2.0**-15, dtype=torch.float16))
        assert scale.item() == 1 and not values.any()

    def test_the_nan_scale_is_inf(self, ct):
        stored = {"weight_packed": half_then_zeros(), "weight_scale": e8m0(255)}
        assert ct.compressors.MXFP4PackedCompressor.decompress(stored, self.mxfp4(ct))["weight"][0, 0] == math.inf

    def test_an_asymmetric_range_overflows(self, ct):
        args = ct.quantization.QuantizationArgs(num_bits=8, symmetric=False)
        assert ct.quantization.utils.calculate_qparams(WIDE_RANGE.min(), WIDE_RANGE.max(), args)[0].item() == math.inf


@release("bitsandbytes", "0.51.0")
def test_bitsandbytes_has_a_mistyped_constant():
    pytest.importorskip("bitsandbytes")
    one, amax = torch.ones(1, 1, dtype=torch.int32), torch.tensor([127.0])
    product = torch.ops.bitsandbytes.int8_mm_dequant(one, amax, amax, dtype=torch.float32)
    assert product.item() == pytest.approx(1.000018, abs=1e-6)
