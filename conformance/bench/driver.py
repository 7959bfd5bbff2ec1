"""The requests that a benchmark makes of a worker, through `Host.apply`."""

from collections.abc import Mapping
from typing import Any

import torch

from conformance.bench import clocks
from conformance.executors.drivers import at_full_size
from conformance.executors.host import Host
from conformance.executors.tensors import as_integers
from conformance.op import Call
from conformance.op.signature import Extent, Tensor

_clocks: dict[int, clocks.Clock] = {}


def _bytes_read(arguments: Mapping[str, Any], declared: Mapping[str, Tensor]) -> int:
    """Each input once. Along an axis that ids name, such as the experts, only the entries that are named count."""
    named: dict[str, torch.Tensor] = {}

    def part_read(name: str) -> torch.Tensor:
        first = declared[name].lengths[0] if name in declared else None
        rows = named.get(first.axis) if isinstance(first, Extent) else None
        return arguments[name] if rows is None else as_integers(arguments[name])[rows]

    for name, tensor in declared.items():
        if tensor.indexes is not None:
            ids = part_read(name)
            named[tensor.indexes] = ids[ids >= 0].unique().long()
    return sum(part_read(name).nbytes for name, value in arguments.items() if torch.is_tensor(value))


def start_clock(host: Host, key: int, call: Call, inputs: Mapping[str, Tensor]) -> tuple[str, int]:
    """Warm the method up, and keep it ready for `sample`. Gives its clock's name, and the bytes that it must move."""
    host.hook("before_case")
    arguments = at_full_size(host, call, host.arena(key, call.poison))
    size = _bytes_read(arguments, inputs) + sum(item.nbytes for item in host.run(key, arguments))
    run, capture = host.prepared(key, arguments), not host.backend.staged
    _clocks[key] = host.guarded("", lambda: clocks.clock_for(run, host.device, host.synchronize, capture))
    return _clocks[key].name, size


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
