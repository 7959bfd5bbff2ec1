"""Backends with kernels alone: partial, unusual and faulty ones."""

import functools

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


class BfloatStages(Backend):
    """Rounds its scales, quotients and operands to bfloat16, and says so."""

    @implements("fp8_quant", granularity=["tensor", "token"], numerics=Numerics("bfloat16"))
    def quantize(self, x, granularity, scale):
        x = x.bfloat16()
        scale = (
            x.abs().amax(1 if granularity == "token" else (0, 1), True) / 448 if scale is None else scale
        ).bfloat16()
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale.float()

    @implements("scaled_mm", granularity=["tensor", "token"], numerics=Numerics("bfloat16"))
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        a, b = (q.bfloat16() * scale.bfloat16() for q, scale in ((a, a_scale), (b, b_scale)))
        return (a.float() @ b.float().T).to(out_dtype)


class ShortPrompts(QuantizerOnly):
    @implements("scaled_mm", granularity=["tensor", "token"], where="m <= 20")
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        return product(a, b, a_scale, b_scale).to(out_dtype)


class LastLayerLarge(Torch):
    """`spoil` changes the products with the last of `count` weights, which no call of a new shape has."""

    count = 14

    def setup(self):
        super().setup()
        self.seen = {}
        weights = {"scaled_mm": "b", "int_mm": "b", "fp8_mm": "b", "mx_matmul": "b", "gguf_matmul": "blocks"}
        for name, weight in (weights | {"awq_matmul": "weight", "int4pack_mm": "weight"}).items():
            if hasattr(self, name):
                setattr(self, name, self.wrapped(getattr(self, name), weight))

    def wrapped(self, kernel, weight):
        @functools.wraps(kernel)
        def call(**arguments):
            contents = arguments[weight].contiguous().view(torch.uint8).numpy().tobytes()
            is_last = self.seen.setdefault(contents, len(self.seen) + 1) == self.count
            return self.spoil(kernel(**arguments)) if is_last else kernel(**arguments)

        return call

    def spoil(self, y):
        return y * 1.02


class LastGgufLayerSmall(LastLayerLarge):
    count = 15

    def spoil(self, y):
        return y * 0.98


class LateExpertLarge(LastLayerLarge):
    count = 30


class LargeWhenDecoding(LastLayerLarge):
    def spoil(self, y):
        return y * 1.02 if len(y) == 1 else y


class SomeChannelsOff(LastLayerLarge):
    """The errors cancel in the gain of the whole layer."""

    def spoil(self, y):
        return torch.cat([y[:, :64], y[:, 64:96] * 1.02, y[:, 96:128] * 0.981, y[:, 128:]], 1)


class LastStackLarge(Torch):
    """One expert of the second stack has scales that are 2% too large."""

    first = None

    def awq_moe(self, x, w13, w13_scales, w13_zeros, w2, w2_scales, w2_zeros, topk_weights, topk_ids):
        self.first = w2.clone() if self.first is None else self.first
        if not torch.equal(self.first, w2):
            w2_scales = torch.cat([w2_scales[:3], w2_scales[3:] * 1.02])
        return super().awq_moe(x, w13, w13_scales, w13_zeros, w2, w2_scales, w2_zeros, topk_weights, topk_ids, None)


class LastCacheLarge(Fp8):
    first = None

    @implements("kv_cache_quant", granularity=["tensor"], format=["e4m3fn"])
    def write(self, k, v, k_scale, v_scale, slot_mapping, slots):
        self.first = self.first or float(v_scale)
        caches = torch.zeros(2, slots, *k.shape[1:])
        caches[0, slot_mapping] = k.float() / k_scale
        caches[1, slot_mapping] = v.float() / v_scale * (1 if float(v_scale) == self.first else 1.02)
        return tuple(caches.clamp(-448, 448).to(torch.float8_e4m3fn))


class Transposes(Fp8):
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        return product(a, b, a_scale, b_scale).to(out_dtype).T
