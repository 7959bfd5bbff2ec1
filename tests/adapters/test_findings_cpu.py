"""The CPU faults of docs/findings.md, each on its smallest input, with the library called directly.

Each test asserts the wrong value that the named release gives, and is skipped under any other release.
"""

import ctypes
import math
from importlib import metadata

import pytest
import torch

FP4 = torch.float4_e2m1fn_x2
WIDE_RANGE = torch.tensor([[-32768.0, 32768.0]], dtype=torch.float16)


def release(distribution, version):
    try:
        found = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        found = None
    return pytest.mark.skipif(found != version, reason=f"seen in {distribution} {version}")


def block(*values, dtype=torch.bfloat16):
    return torch.tensor([[*values] + [0.0] * (32 - len(values))], dtype=dtype)


def half_then_zeros():
    """A packed MXFP4 block of 0.5, 0, 0 and so on."""
    return torch.tensor([[1] + [0] * 15], dtype=torch.uint8)


def e8m0(code):
    return torch.tensor([[code]], dtype=torch.uint8)


@release("ggml-python", "0.0.45")
@pytest.mark.parametrize(("activation", "finite"), [(2040.0, True), (2048.0, False)])
def test_ggml_block_sum_overflows(activation, finite):
    import ggml

    ggml.ggml_cpu_init()
    floats = ctypes.POINTER(ctypes.c_float)
    x, quantized, weights = torch.full((32,), activation), torch.zeros(36).byte(), torch.zeros(20).byte()
    ggml.ggml_get_type_traits_cpu(ggml.GGML_TYPE_Q8_1).contents.from_float(
        ctypes.cast(x.data_ptr(), floats), quantized.data_ptr(), 32
    )
    result = ctypes.c_float()
    dot = ggml.ggml_get_type_traits_cpu(ggml.GGML_TYPE_Q4_1).contents.vec_dot
    dot(32, ctypes.pointer(result), 0, weights.data_ptr(), 0, quantized.data_ptr(), 0, 1)
    assert result.value == 0 if finite else math.isnan(result.value)


@release("torchao", "0.18.0")
class TestTorchao:
    @pytest.fixture
    def mx(self):
        return pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")

    def per_row(self, x):
        from torchao.quantization import Float8Tensor, PerRow

        return Float8Tensor.from_hp(x, granularity=PerRow())

    def test_a_row_of_zeros_becomes_nan(self):
        assert self.per_row(torch.zeros(2, 2, dtype=torch.bfloat16)).dequantize().isnan().all()

    def test_a_small_float16_row_gets_a_scale_of_zero(self):
        row = self.per_row(torch.tensor([[1e-5, 0.0]] * 2, dtype=torch.float16)).dequantize()[0]
        assert row[0] == 0 and row[1].isnan()

    def test_an_asymmetric_range_overflows_float16(self):
        from torchao.quantization.quant_primitives import MappingType, choose_qparams_affine

        scale, _ = choose_qparams_affine(WIDE_RANGE, MappingType.ASYMMETRIC, [1, 2], torch.int8)
        assert scale == math.inf

    def test_one_column_is_refused(self):
        with pytest.raises(RuntimeError, match="invalid for input of size 1"):
            self.per_row(torch.ones(2, 1, dtype=torch.bfloat16))

    @pytest.mark.parametrize(
        ("rule", "got"), [("floor", 2.0**-126), ("even", 2.0**-126), ("ceil", 2.0**-126), ("rceil", 0)]
    )
    def test_the_least_scale_is_not_the_one_divided_by(self, mx, rule, got):
        scale, codes = mx.to_mx(block(2.0**-125), FP4, 32, mx.ScaleCalculationMode(rule))
        assert mx.to_dtype(codes, scale, FP4, 32, torch.float32)[0, 0] == got

    def test_rceil_is_one_too_low_just_over_a_boundary(self, mx):
        scale, _ = mx.to_mx(block(1536 + 2.0**-13, dtype=torch.float32), FP4, 32, mx.ScaleCalculationMode.RCEIL)
        assert scale.view(torch.uint8).item() == 127 + 8

    def test_the_scale_overflows_float16(self, mx):
        first, second = mx.to_dtype(half_then_zeros(), e8m0(127 + 16), FP4, 32, torch.float16)[0, :2]
        assert first == math.inf and second.isnan()


@release("amd-quark", "0.13")
class TestQuark:
    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def imported(cls):
        from conformance.references.quark import setup

        setup()

    def parts(self, rule, dtype, x=None):
        """Quark's fake quantizer, calibrated on `x`, and its exporter; or without `x` its loader."""
        from quark.torch.export.nn.modules.realquantizer import get_real_quantizer
        from quark.torch.quantization.config.config import OCP_MXFP4Spec
        from quark.torch.quantization.tensor_quantize import FakeQuantizeBase

        spec = OCP_MXFP4Spec(ch_axis=-1, is_dynamic=False, scale_calculation_mode=rule).to_quantization_spec()
        quantizer = None if x is None else FakeQuantizeBase.get_fake_quantize(spec)
        fake = None if x is None else quantizer(x)
        return fake, get_real_quantizer(spec, quantizer, False, True, dtype, torch.device("cpu"))

    def exported(self, x, rule):
        """The scale's exponent, the first code, and the first fake-quantized value."""
        fake, exporter = self.parts(rule, x.dtype, x)
        packed = exporter.to_real_quantize_params(x)
        exporter.maybe_convert_and_transpose_scale()
        return exporter.scale.item() - 127, packed[0, 0].item() & 15, fake[0, 0].item()

    @pytest.mark.parametrize(
        ("amax", "dtype", "rule", "exponent", "value"),
        [
            (7.96875, torch.bfloat16, "floor", 1, 8.0),
            (7.9999995, torch.float32, "floor", 1, 8.0),
            (65504.0, torch.float16, "floor", 14, math.inf),
            (16.125, torch.bfloat16, "ceil", 2, 16.0),
            (2.0**-24, torch.float16, "ceil", -23, 2.0**-24),
        ],
    )
    def test_the_exponent_is_taken_in_the_inputs_dtype(self, amax, dtype, rule, exponent, value):
        assert self.exported(block(amax, dtype=dtype), rule)[::2] == (exponent, value)

    def test_ceil_fake_quantizes_under_a_scale_that_e8m0_cannot_hold(self):
        assert self.exported(block(2.0**-140, dtype=torch.float32), "ceil")[2] == 2.0**-140

    def test_the_least_scale_is_exported_doubled(self):
        four = 6
        assert self.exported(block(2.0**-125), "even")[:2] == (-126, four)

    def test_even_takes_the_greatest_exponent_when_amax_rounds_to_inf(self):
        assert self.exported(block(1.75 * 2.0**127), "even")[0] == 127

    @pytest.mark.parametrize(("code", "dtype"), [(127 + 16, torch.float16), (255, torch.float32)])
    def test_the_loaders_scale_becomes_inf(self, code, dtype):
        loader = self.parts("even", dtype)[1]
        loader.scale = e8m0(code)
        first, second = loader(half_then_zeros())[0, :2]
        assert first == math.inf and second.isnan()

    def int8_scale(self, x):
        from quark.torch.quantization.config.config import Int8PerChannelSpec
        from quark.torch.quantization.tensor_quantize import FakeQuantizeBase

        quantizer = FakeQuantizeBase.get_fake_quantize(Int8PerChannelSpec(ch_axis=0).to_quantization_spec())
        quantizer.observe(x)
        return quantizer.scale

    def test_an_asymmetric_range_overflows_float16(self):
        assert self.int8_scale(WIDE_RANGE) == math.inf

    def test_a_block_of_zeros_has_epsilon_for_its_nvfp4_scale(self):
        from conformance.backends.quark import Quark

        _, scale = Quark().nvfp4_quant(torch.zeros(1, 16), torch.full((1, 1), 2.0**-20))
        assert scale.float().item() == 2.0**-23 / 2.0**-20

    def test_nan_is_refused(self):
        with pytest.raises(RuntimeError, match="min val should be less than max val"):
            self.int8_scale(torch.tensor([[math.nan, 1.0], [1.0, 2.0]]))


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="seen in torch 2.13")
@pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="oneDNN is called only with AVX-512 VNNI")
def test_torch_int_mm_can_write_nothing():
    a, b = torch.tensor([[3]], dtype=torch.int8), torch.tensor([[1], [2]], dtype=torch.int8)
    out = torch.full((1, 2), 7, dtype=torch.int32)
    assert torch._int_mm(a, b.T, out=out).tolist() == [[7, 7]]
    assert torch._int_mm(a, b.view(1, 2), out=out).tolist() == [[3, 6]]
    far = torch.empty(2**31 + 1, dtype=torch.int8).as_strided((2, 1), (2**31, 1)).copy_(b)
    out = torch.full((2, 2), 7, dtype=torch.int32)
    assert torch._int_mm(far, torch.ones(1, 2, dtype=torch.int8), out=out).tolist() == [[7, 7], [7, 7]]
