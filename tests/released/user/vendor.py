"""A vendor's backends, as written against the release. The stored files name them, so they must not change."""

import torch

from conformance import Backend, Numerics, implements


class Good(Backend):
    name = "vendor"

    def facts(self):
        return {"vendor.gen": 2}

    @implements(
        "fp8_quant",
        format=["e4m3fn", "e5m2"],
        granularity=["tensor", "token"],
        dtype=["float16"],
        numerics=Numerics(min_scale=1e-30),
        where="m > 0 and k <= 128",
    )
    def quantize(self, x, format, granularity):
        dtype = getattr(torch, f"float8_{format}")
        top, x = torch.finfo(dtype).max, x.float()
        amax = x.abs().amax(dim=(0, 1) if granularity == "tensor" else 1, keepdim=True)
        scale = (amax / top).clamp(min=1e-30)
        return (x / scale).clamp(-top, top).to(dtype), scale


class Faulty(Good):
    name = "vendor"

    def quantize(self, x, format, granularity):
        q, scale = super().quantize(x, format, granularity)
        return q, scale * 2 if format == "e5m2" else scale


class Scribbling(Good):
    name = "vendor"

    def quantize(self, x, format, granularity):
        result = super().quantize(x, format, granularity)
        x.zero_()
        return result
