"""What a custom op of torch's allocates in C++. That calls no Python function, so it is caught in the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_OWN_NAMESPACES = ("aten", "prims", "profiler")
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty")
_FILLED = ("zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full")
# A list of tensors cannot take None back through the dispatcher, though C++ may leave one of them undefined.
_UNDEFINED = torch.empty(0)


def is_custom_op(function: object) -> bool:
    packet = getattr(function, "overloadpacket", function)
    return isinstance(packet, torch._ops.OpOverloadPacket) and not packet._qualified_op_name.startswith(_OWN_NAMESPACES)


def _exchanged(result: Any, old: object, new: object) -> Any:
    if type(result) is tuple:
        return tuple(_exchanged(each, old, new) for each in result)
    return [new if each is old else each for each in result] if isinstance(result, list) else result


class InnerAllocations(TorchDispatchMode):
    """`replace` is given each new tensor, the keywords that made it and whether it was filled."""

    def __init__(self, replace: Callable[[torch.Tensor, dict[str, Any], bool], torch.Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def call(self, op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self:
            return _exchanged(op(*args, **kwargs), _UNDEFINED, None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports the compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        devices = {value.device.type for value in (*args, *kwargs.values()) if type(value) is torch.Tensor}
        if is_custom_op(func) and devices and devices <= {"cpu", "cuda"}:
            backend = torch._C.DispatchKey.CUDA if "cuda" in devices else torch._C.DispatchKey.CPU
            with self:  # a mode is off while it handles a call
                return _exchanged(func.redispatch(torch._C.DispatchKeySet(backend), *args, **kwargs), None, _UNDEFINED)
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        is_new = func.namespace == "aten" and name in (*_UNINITIALIZED, *_FILLED)
        return self._replace(result, kwargs, name in _FILLED) if is_new else result
