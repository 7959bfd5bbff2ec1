"""What amd-quark gives for float32 copies of the inputs, so that its scales and quotients are float32 too."""

import os
import sys
from typing import Any

import torch
from torch import Tensor

from conformance.api import Unavailable, implements

_MX_SPECS = {
    "mxfp4": "OCP_MXFP4Spec",
    "mxfp6_e2m3": "OCP_MXFP6E2M3Spec",
    "mxfp6_e3m2": "OCP_MXFP6E3M2Spec",
    "mxfp8_e4m3": "OCP_MXFP8E4M3Spec",
    "mxfp8_e5m2": "OCP_MXFP8E5M2Spec",
}
_PACKED = ["mxfp4", "mxfp6_e2m3", "mxfp6_e3m2"]
_RULES = ["floor", "even", "ceil"]


def setup() -> None:
    os.environ.setdefault("QUARK_DISABLE_COMPILE", "1")
    # The first import builds an extension with ninja, which is installed beside the interpreter.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
    try:
        import quark.torch  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        raise Unavailable(f"amd-quark cannot be imported ({error}); install quant-conformance[quark]") from None


def _spec(name: str, **options: Any) -> Any:
    from quark.torch.quantization.config import config

    return getattr(config, name)(is_dynamic=False, **options).to_quantization_spec()


def _mx_spec(format: str, scale_rule: str) -> Any:
    return _spec(_MX_SPECS[format], ch_axis=-1, scale_calculation_mode=scale_rule)


def _quantizer(spec: Any) -> Any:
    from quark.torch.quantization.tensor_quantize import FakeQuantizeBase

    return FakeQuantizeBase.get_fake_quantize(spec, torch.device("cpu"))


def _exporter(spec: Any, quantizer: Any) -> Any:
    from quark.torch.export.nn.modules.realquantizer import get_real_quantizer

    return get_real_quantizer(spec, quantizer, False, True, torch.float32, torch.device("cpu"))


@implements("fp8_quant", format=["e4m3fn", "e5m2"], granularity=["tensor", "token"])
def fp8_quant(x: Tensor, format: str, granularity: str, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    family = f"FP8{format[:4].upper()}"
    if granularity == "tensor":
        spec = _spec(f"{family}PerTensorSpec", observer_method="min_max")
    else:
        spec = _spec(f"{family}PerChannelSpec", ch_axis=0)
    quantizer = _quantizer(spec)
    if scale is None:
        quantizer.observe(x.float())
    else:
        quantizer.scale = scale.flatten()
    return _exporter(spec, quantizer).to_real_quantize_params(x.float()), quantizer.scale.reshape(-1, 1)


@implements("mx_quant", format=_PACKED, scale_rule=_RULES)
def mx_quant(x: Tensor, format: str, scale_rule: str) -> tuple[Tensor, Tensor]:
    spec = _mx_spec(format, scale_rule)
    quantizer = _quantizer(spec)
    quantizer.observe(x.float())
    exporter = _exporter(spec, quantizer)
    packed = exporter.to_real_quantize_params(x.float())
    exporter.maybe_convert_and_transpose_scale()
    return packed, exporter.scale


@implements("mx_qdq", scale_rule=_RULES)
def mx_qdq(x: Tensor, format: str, scale_rule: str) -> Tensor:
    return _quantizer(_mx_spec(format, scale_rule))(x.float()).to(x.dtype)


@implements("mx_dequant", format=_PACKED)
def mx_dequant(packed: Tensor, scale: Tensor, format: str, out_dtype: torch.dtype) -> Tensor:
    loader = _exporter(_mx_spec(format, "even"), None)
    loader.scale = scale
    return loader(packed).to(out_dtype)
