"""The requests that a benchmark makes of a worker, through `Host.apply`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from conformance.bench import clocks
from conformance.bench.copies import copies_to_judge, repeat
from conformance.bench.sample import Repetition
from conformance.executors.guards import Arena
from conformance.executors.host import Host
from conformance.executors.tensors import as_integers
from conformance.op import Call, Output, Reply
from conformance.op.signature import Extent, Tensor

_clocks: dict[int, clocks.Clock] = {}


def _at_full_size(host: Host, call: Call, repetitions: Sequence[Repetition]) -> dict[str, Any]:
    arguments = host.placed(call, Arena(call.poison, host.device))
    return arguments | repeat({name: value for name, value in arguments.items() if torch.is_tensor(value)}, repetitions)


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


def run_once(
    host: Host,
    key: int,
    call: Call,
    repetitions: Sequence[Repetition],
    outputs: Sequence[Output],
    inputs: Mapping[str, Tensor] = {},
) -> tuple[list[Reply], int]:
    """Run at full size. Gives the copies of the result that are to be judged, and the bytes that the op must move."""
    host.hook("before_case")
    arguments = _at_full_size(host, call, repetitions)
    items = host.run(key, arguments)
    copies = copies_to_judge(items, outputs, repetitions)
    replies = [Reply(host.outputs(copy)) for copy in copies] if items[:1] else [Reply()]
    host.hook("after_case")
    return replies, _bytes_read(arguments, inputs) + sum(item.nbytes for item in items)


def start_clock(host: Host, key: int, call: Call, repetitions: Sequence[Repetition]) -> str:
    """Warm the method up, and keep it ready for `sample`. Gives the name of its clock."""
    host.hook("before_case")
    run = host.prepared(key, _at_full_size(host, call, repetitions))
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
