"""A build of ggml with its Vulkan backend, through ctypes: the part of its C interface that the graphs use."""

import ctypes
import os
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from conformance.api import Unavailable

FOLDER_VARIABLE = "CONFORMANCE_GGML_LIBS"
_LIBRARY = "libggml-vulkan.so"
_REMEDY = f"set {FOLDER_VARIABLE} to the folder of llama.cpp's {_LIBRARY}, which conda-forge's llama.cpp has"


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _TensorHead(ctypes.Structure):
    _fields_ = (("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4))


_Tensor = POINTER(_TensorHead)
# Each function's result, then its parameters.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "ggml_version": (c_char_p,),
    "ggml_commit": (c_char_p,),
    "ggml_init": (c_void_p, _InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_new_tensor_4d": (_Tensor, c_void_p, c_int, c_int64, c_int64, c_int64, c_int64),
    "ggml_dup_tensor": (_Tensor, c_void_p, _Tensor),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, _Tensor),
    "ggml_op_desc": (c_char_p, _Tensor),
    "ggml_get_rows": (_Tensor, c_void_p, _Tensor, _Tensor),
    "ggml_mul_mat": (_Tensor, c_void_p, _Tensor, _Tensor),
    "ggml_mul_mat_set_prec": (None, _Tensor, c_int),
    "ggml_mul_mat_id": (_Tensor, c_void_p, _Tensor, _Tensor, _Tensor),
    "ggml_permute": (_Tensor, c_void_p, _Tensor, c_int, c_int, c_int, c_int),
    "ggml_flash_attn_ext": (_Tensor, c_void_p, _Tensor, _Tensor, _Tensor, _Tensor, c_float, c_float, c_float),
    "ggml_flash_attn_ext_add_sinks": (None, _Tensor, _Tensor),
    "ggml_flash_attn_ext_set_prec": (None, _Tensor, c_int),
    "ggml_backend_vk_reg": (c_void_p,),
    "ggml_backend_reg_dev_count": (c_size_t, c_void_p),
    "ggml_backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_dev_description": (c_char_p, c_void_p),
    "ggml_backend_dev_init": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_supports_op": (c_bool, c_void_p, _Tensor),
    "ggml_backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_clear": (None, c_void_p, c_uint8),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_tensor_set": (None, _Tensor, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, _Tensor, c_void_p, c_size_t, c_size_t),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
}


def load() -> Any:
    """The functions, as attributes. ggml's CPU backend is not loaded, so nothing can fall back to it."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        raise Unavailable(f"no build of ggml with Vulkan is named; {_REMEDY}")
    try:
        # ggml-python makes the symbols of its own release of ggml global, and this build must not bind to those.
        library = ctypes.CDLL(str(Path(folder).expanduser().absolute() / _LIBRARY), os.RTLD_DEEPBIND)
        functions = {name: ctypes.CFUNCTYPE(*types)((name, library)) for name, types in _FUNCTIONS.items()}
    except (OSError, AttributeError) as error:
        raise Unavailable(f"{_LIBRARY} cannot be loaded ({error}); {_REMEDY}") from None
    return SimpleNamespace(ggml_init_params=_InitParams, **functions)
