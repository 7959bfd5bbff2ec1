"""The requests that a benchmark makes of a worker, through `Host.apply`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from conformance.bench import clocks
from conformance.bench.copies import copies_to_judge, repeat
from conformance.bench.sample import Repetition
from conformance.executors.guards import Arena
from conformance.executors.host import Host
from conformance.executors.tensors import to_numpy, to_torch
from conformance.op.base import Output
from conformance.op.calls import Call, Reply

_clocks: dict[int, clocks.Clock] = {}


def _at_full_size(
    host: Host, key: int, call: Call, repetitions: Sequence[Repetition]
) -> tuple[Callable[[], Any], dict[str, torch.Tensor]]:
    """The method, prepared and bound, and its tensor arguments."""
    arguments = host.placed(call, Arena(call.poison, host.device))
    names = [name for name, value in call.arguments.items() if isinstance(value, np.ndarray)]
    as_arrays = host.backend.arrays == "numpy"
    tensors = repeat({name: to_torch(arguments[name]) if as_arrays else arguments[name] for name in names}, repetitions)
    arguments |= {name: to_numpy(tensor) if as_arrays else tensor for name, tensor in tensors.items()}
    return host.prepared(key, arguments), tensors


def _bytes_read(tensors: Mapping[str, torch.Tensor]) -> float:
    """Each input once, but of the experts only those that are chosen."""
    if (ids := tensors.get("topk_ids")) is None:
        return sum(tensor.nbytes for tensor in tensors.values())
    chosen = ids[ids >= 0].unique()
    used = int((tensors["expert_map"][chosen] >= 0).sum()) if "expert_map" in tensors else len(chosen)
    return sum(tensor.nbytes * (used / len(tensor) if tensor.ndim == 3 else 1) for tensor in tensors.values())


def run_once(
    host: Host, key: int, call: Call, repetitions: Sequence[Repetition], outputs: Sequence[Output]
) -> tuple[list[Reply], int]:
    """Run at full size. Gives the copies of the result that are to be judged, and the bytes that the op must move."""
    host.hook("before_case")
    run, tensors = _at_full_size(host, key, call, repetitions)
    result = host.guarded("", run)
    host.synchronize()
    items = list(result) if isinstance(result, tuple | list) else [result]
    if not all(isinstance(item, torch.Tensor) for item in items):
        items = [to_torch(array) for array in host.outputs(result)]
    copies = copies_to_judge(items, outputs, repetitions)
    replies = [Reply(host.outputs(copy)) for copy in copies] if items[:1] else [Reply()]
    host.hook("after_case")
    return replies, round(_bytes_read(tensors)) + sum(item.nbytes for item in items)


def start_clock(host: Host, key: int, call: Call, repetitions: Sequence[Repetition]) -> str:
    """Warm the method up, and keep it ready for `sample`. Gives the name of its clock."""
    host.hook("before_case")
    run, _ = _at_full_size(host, key, call, repetitions)
    capture = not host.backend.staged
    _clocks[key] = host.guarded("", lambda: clocks.clock_for(run, host.device, host.synchronize, capture))
    return _clocks[key].name


def sample(host: Host, key: int, seconds: float) -> list[float]:
    return list(host.guarded("", lambda: clocks.sample_for(_clocks[key], seconds)))


def stop_clock(host: Host, key: int) -> None:
    _clocks.pop(key, None)
    host.hook("after_case")
    if host.device.type == "cuda":
        torch.cuda.empty_cache()


def ceiling(host: Host, kind: str) -> float:
    """Bytes a second for `copy`; FLOP/s for `matmul` and `matmul_8_bits`."""
    if kind == "copy":
        return clocks.copy_bandwidth(host.device)
    return clocks.matmul_rate(host.device, eight_bits=kind == "matmul_8_bits")


def threads(_: Host) -> int:
    return torch.get_num_threads()
