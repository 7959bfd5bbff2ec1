"""The kernels that vLLM ships as source or without a schema, loaded without the package around them.

Each name in `_LOADERS` is an attribute of this module, and raises `ImportError` if it cannot be had.
"""

import ast
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from conformance.backends.vllm import kernels

_LAYERS, _ATTENTION = "model_executor/layers", "v1/attention/ops"
# In 0.36 the Triton files of attention need more of the package, and DeepGEMM's indexer has another result.
_EARLIER = ("0.22",)
_FP8 = torch.finfo(torch.float8_e4m3fn)
KV_MODES = SimpleNamespace(NONE=0, FP8_PER_TENSOR=1, INT8_PER_TOKEN_HEAD=2, FP8_PER_TOKEN_HEAD=3)


def needs(*sources: str) -> str:
    return " and ".join(f'has("{__name__}:{source}")' for source in sources)


def _file(relative: str, releases: Sequence[str] = kernels.RELEASES) -> Path:
    """Python has no schemas to check, so the release itself must be known."""
    if not (version := kernels.version()).startswith(tuple(f"{release}." for release in releases)):
        raise ImportError(f"the {relative} of vLLM {' and '.join(releases)} is known, not of vLLM {version}")
    if not (path := kernels.home() / relative).is_file():
        raise ImportError(f"{kernels.home()} has no {relative}")
    return path


def _surroundings() -> dict[str, Any]:
    """What the functions that are taken would import: vLLM's answers on an NVIDIA GPU, with no variable set."""
    triton, capability = importlib.import_module("triton"), torch.cuda.get_device_capability
    platform = SimpleNamespace(
        is_cuda=lambda: True,
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        fp8_dtype=lambda: torch.float8_e4m3fn,
        is_device_capability=lambda number: capability() == divmod(number, 10),
        is_device_capability_family=lambda number: capability()[0] == number // 10,
    )
    return {
        "Any": Any,
        "functools": functools,
        "torch": torch,
        "triton": triton,
        "tl": importlib.import_module("triton.language"),
        "current_platform": platform,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "resolve_moe_use_td": lambda: False,
        "warn_if_moe_use_td_ineffective": lambda *_, **__: None,
        "set_triton_allocator": lambda device: triton.set_allocator(
            lambda size, *_: torch.empty(size, dtype=torch.int8, device=device)
        ),
    }


def _functions(relative: str, *names: str, releases: Sequence[str] = kernels.RELEASES, **known: Any) -> ModuleType:
    """A module of those statements of a file that define the named functions, or any. `known` are its other globals."""
    path = _file(relative, releases)
    tree, module = ast.parse(path.read_text()), ModuleType(f"vllm_{path.stem}")
    tree.body = [
        statement
        for statement in tree.body
        if any(isinstance(node, ast.FunctionDef) and (node.name in names or not names) for node in ast.walk(statement))
    ]
    vars(module).update(_surroundings() | known)
    exec(compile(tree, path, "exec"), vars(module))
    return module


def _fused_moe() -> ModuleType:
    kernel = ("write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel", "get_default_config")
    module = _functions(f"{_LAYERS}/fused_moe/fused_moe.py", *kernel)
    helpers = _functions(f"{_LAYERS}/fused_moe/utils.py", "enable_swap_ab")
    vars(module).update(vars(helpers) | vars(module))
    return module


def _int8_utils() -> ModuleType:
    names = ("round_int8", "_per_token_quant_int8", "per_token_quant_int8")
    return _functions(f"{_LAYERS}/quantization/utils/int8_utils.py", *names)


def _deep_gemm() -> ModuleType:
    spec = importlib.util.spec_from_file_location("vllm_deep_gemm", _file("third_party/deep_gemm/__init__.py"))
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _mqa_logits() -> Any:
    _file("third_party/deep_gemm/__init__.py", _EARLIER)
    return sys.modules[__name__].deep_gemm.fp8_fp4_mqa_logits


def _attention(name: str, **known: Any) -> ModuleType:
    return _functions(f"{_ATTENTION}/triton_{name}.py", releases=_EARLIER, **known)


def _unified_attention() -> ModuleType:
    helpers = {name: each for name, each in vars(_attention("attention_helpers")).items() if not name.startswith("__")}
    return _attention("unified_attention", **helpers, KVQuantMode=KV_MODES, is_batch_invariant=False, float8_info=_FP8)


def _cache_writers() -> ModuleType:
    return _attention(
        "reshape_and_cache_flash",
        is_quantized_kv_cache=lambda name: name != "auto",
        _PER_TOKEN_HEAD_QUANT_PARAMS={torch.int8: (127.0, -128.0), torch.float8_e4m3fn: (_FP8.max, _FP8.min)},
    )


def _library(name: str) -> Any:
    """The ops of one of FlashMLA's libraries, whose arguments have no names in 0.22."""
    kernels.load_library(_file(f"{name}.abi3.so"))
    return getattr(torch.ops, name)


_LOADERS: dict[str, Callable[[], Any]] = {
    "deep_gemm": _deep_gemm,
    "mqa_logits": _mqa_logits,
    "fused_moe": _fused_moe,
    "int8_utils": _int8_utils,
    "unified_attention": _unified_attention,
    "decode_attention": lambda: _attention("decode_attention", is_hip_=False),
    "cache_writers": _cache_writers,
    "flash_mla": lambda: _library("_flashmla_C"),
    "flash_mla_fp8": lambda: _library("_flashmla_extension_C"),
}


def __getattr__(name: str) -> Any:
    if name not in _LOADERS:
        raise AttributeError(name)
    globals()[name] = _LOADERS[name]()
    return globals()[name]
