"""The kernels that vLLM ships as source, loaded without the package around them.

`deep_gemm`, `fused_moe` and `int8_utils` are attributes of this module, and raise `ImportError` if they cannot be had.
"""

import ast
import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from conformance.backends.vllm import kernels

_LAYERS = "model_executor/layers"


def needs(*sources: str) -> str:
    return " and ".join(f'has("{__name__}:{source}")' for source in sources)


def _file(relative: str) -> Path:
    """Python has no schemas to check, so the release itself must be known."""
    if not (version := kernels.version()).startswith(tuple(f"{release}." for release in kernels.RELEASES)):
        raise ImportError(f"the Python files of vLLM {' and '.join(kernels.RELEASES)} are known, not of vLLM {version}")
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


def _functions(relative: str, *names: str) -> ModuleType:
    """A module of those statements of a file that define the named functions."""
    path = _file(relative)
    tree, module = ast.parse(path.read_text()), ModuleType(f"vllm_{path.stem}")
    tree.body = [
        statement
        for statement in tree.body
        if any(isinstance(node, ast.FunctionDef) and node.name in names for node in ast.walk(statement))
    ]
    vars(module).update(_surroundings())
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


def __getattr__(name: str) -> Any:
    loaders = {"deep_gemm": _deep_gemm, "fused_moe": _fused_moe, "int8_utils": _int8_utils}
    if name not in loaders:
        raise AttributeError(name)
    globals()[name] = loaders[name]()
    return globals()[name]
