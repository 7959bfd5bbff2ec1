"""A case or two through each kernel of the CPU libraries, and what their backends say without them."""

import sys
from functools import cache

import pytest

from conformance import Unavailable
from conformance.cases.ids import parse_id
from conformance.engine.foreground import Foreground
from conformance.executors.discovery import find_backend
from conformance.executors.inspection import inspect_backend

CASES = {
    "onnxruntime": [
        "fp8_quant-e4m3fn-token-static-float32-m3-k64-normal",
        "int8_quant-asymmetric-tensor-float32-m3-k64-normal",
        "int4_dequant-int4-g32-to_float32-m3-k64-every_code",
        "scaled_mm-int8-tensor-bias-to_float32-m3-n5-k64-exact",
        "weight_dequant-uint2b2-g16-to_float16-n3-k40-every_code",
        "weight_matmul-uint4-g32-bias-float32-m3-n5-k80-normal",
        "weight_matmul-uint8-g16-float16-m3-n5-k48-normal",
        "weight_matmul-nf4-g64-float32-m3-n5-k128-exact",
        "moe-uint4-group-g16-silu-bias-float32-m3-n32-k48-e3-top2-dropped-wide",
        "moe-uint4b8-group-g16-swiglu_oai-limit7-float16-m3-n32-k48-e3-top2-wide",
    ],
    "mlx": [
        "mx_quant-mxfp4-rceil-bfloat16-m3-k64-normal",
        "nvfp4_quant-float32-m2-k48-normal",
        "weight_dequant-affine3-g32-to_float16-n3-k96-every_code",
        "weight_matmul-affine5-g64-bias-bfloat16-m3-n5-k128-exact",
        "weight_matmul-nvfp4-float32-m3-n5-k64-exact",
        "gguf_expert_matmul-Q4_1-float32-m3-n5-k64-e4-top2-exact",
    ],
    "compressed-tensors": [
        "fp8_quant-e4m3fn-block-g32-bfloat16-m35-k80-normal",
        "int4_quant-uint4-g32-bfloat16-m3-k64-normal",
        "mx_quant-mxfp8_e4m3-even-bfloat16-m3-k64-normal",
        "nvfp4_dequant-to_bfloat16-m3-k48-normal",
        "weight_dequant-uint3-g16-to_float16-n13-k48-every_code",
    ],
    "bitsandbytes": [
        "int8_quant-symmetric-token-float16-m3-k64-normal",
        "weight_dequant-nf4-g32-to_float32-n3-k96-every_code",
        "weight_matmul-nf4-g64-bias-bfloat16-m3-n5-k128-exact",
    ],
    "torchao": [
        "mx_quant-swizzled-mxfp4-floor-bfloat16-m130-k160-normal",
        "nvfp4_matmul-swizzled-bias-to_bfloat16-m3-n130-k80-exact",
    ],
}
foreground = cache(Foreground)


def package(backend):
    return backend.replace("-", "_")


@pytest.mark.parametrize(("backend", "case_id"), [(name, case) for name, cases in CASES.items() for case in cases])
def test_a_case_passes(backend, case_id):
    pytest.importorskip(package(backend))
    kernels, case = foreground(backend), parse_id(case_id)
    methods, refusal = kernels.info.claiming(case.op_name, case.params)
    assert methods, refusal
    for method in methods:
        outcome = kernels.examine(case, method, kernels.runner.problems(case), explain=False)
        assert outcome.status == "passed", outcome.message


@pytest.mark.parametrize("name", ["onnxruntime", "mlx", "compressed-tensors", "bitsandbytes"])
def test_a_missing_library_is_unavailable_with_its_extra(name, monkeypatch):
    for module in [package(name), *(module for module in sys.modules if module.startswith(f"{package(name)}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    backend = find_backend(name)
    assert inspect_backend(backend, name).methods
    with pytest.raises(Unavailable, match=rf"{package(name)}.* cannot be imported .*; install .*\[{name}\]"):
        backend().setup()
