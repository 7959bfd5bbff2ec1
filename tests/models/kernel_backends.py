"""Backends with kernels alone: partial, unusual and faulty ones."""

import torch

from conformance import Backend, Numerics, implements
from conformance.backends.torch import Torch
from conformance.formats.dtypes import load, store


class QuantizerOnly(Backend):
    @implements("fp8_quant")
    def quantize(self, x, format, granularity, scale, group_size):
        return Torch().fp8_quant(x, format, granularity, scale, group_size, None, None)


def product(a, b, a_scale, b_scale):
    return (a.float() * a_scale) @ (b.float() * b_scale).T


class Fp8(QuantizerOnly):
    @implements("scaled_mm", granularity=["tensor", "token"])
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        return product(a, b, a_scale, b_scale).to(out_dtype)


class Fnuz(Fp8):
    @implements("scaled_mm", format=["e4m3fnuz"], granularity=["tensor", "token"])
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        return product(a, b, a_scale, b_scale).to(out_dtype)

    @implements("fp8_to_fnuz")
    def convert(self, q, scale):
        return (q.float() / 2).to(torch.float8_e4m3fnuz), scale * 2


class NeedsHopper(Fp8):
    @implements("scaled_mm", requires="sm>=900")
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        raise AssertionError("this is gated")


class WeightOnlyNumpy(Backend):
    arrays = "numpy"

    @implements("fp8_weight_matmul", granularity=["tensor"], dtype=["bfloat16"], numerics=Numerics("bfloat16"))
    def multiply(self, x, weight, scale):
        return store(load(x) @ load(store(load(weight) * load(scale), "bfloat16")).T, "bfloat16")


class BfloatMx(Backend):
    @implements("mx_quant", dtype=["bfloat16"])
    def quantize(self, x, format, scale_rule):
        return Torch().mx_quant(x, format, scale_rule)

    @implements("mx_dequant", out_dtype=["bfloat16"])
    def dequantize(self, packed, scale, format, out_dtype):
        return Torch().mx_dequant(packed, scale, format, out_dtype)


class DropsTail(Fp8):
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        return product(a[:, :-64], b[:, :-64], a_scale, b_scale).to(out_dtype)


class SlightlyLarge(Fp8):
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        return (product(a, b, a_scale, b_scale) * 1.005).to(out_dtype)


class Transposes(Fp8):
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        return product(a, b, a_scale, b_scale).to(out_dtype).T
