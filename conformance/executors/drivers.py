"""Calls whose tensors are made and reduced on the device, because they are too large to send."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from conformance.executors.copies import repeat
from conformance.executors.guards import Arena
from conformance.executors.memory import alone
from conformance.executors.tensors import as_integers, to_numpy, to_torch
from conformance.gating.hardware import GIB
from conformance.op import Burst, Call, Copies, OutOfMemory, Refuted, Reply, Sweep, Tiling, TooLarge

if TYPE_CHECKING:
    from conformance.executors.host import Host

_MOST_RUNS = 4096
_MOST_ODD_TILES = 4
_COMPARED_ELEMENTS = 1 << 26


def sweep(host: Host, key: int, call: Call, values: Sweep) -> Reply:
    arguments, bits, shape = host.placed(call, host.arena(key, call.poison)), values.bits, values.shape
    size = shape[0] * shape[1]
    offsets = torch.arange(size, dtype=torch.int32, device=host.device).view(shape)
    x, starts, codes = torch.empty_like(offsets), list[int](), list[int]()
    for start in range(bits.start, bits.stop, size):
        torch.add(offsets, start - (start >> 31 << 32), out=x)
        q = host.run(key, {**arguments, "x": x.view(torch.float32)})[0]
        if q.shape != x.shape or q.element_size() != 1:
            raise Refuted("contract", "q has the wrong shape or dtype", f"got {list(q.shape)} of {q.dtype}")
        flat = as_integers(q).reshape(-1)[: bits.stop - start]
        least, most = flat.aminmax()
        if least == most:
            firsts = torch.zeros(1, dtype=torch.int64, device=flat.device)
        else:
            if "fnuz" not in str(q.dtype):
                flat = torch.where(flat == 0x80, 0, flat)  # the sign of zero is free
            firsts = torch.nn.functional.pad((flat[1:] != flat[:-1]).nonzero()[:_MOST_RUNS, 0] + 1, (1, 0))
        starts += (firsts + start).tolist()
        codes += flat[firsts].tolist()
        if len(starts) > _MOST_RUNS:
            return Reply(report=(starts[:-1], codes[:-1], starts[-1]))
    return Reply(report=(starts, codes, bits.stop))


def tiled(host: Host, key: int, call: Call, tiling: Tiling) -> Reply:
    arguments = host.placed(call, host.arena(key, call.poison))
    with alone(host.device) as free:
        if free < tiling.bytes * 1.25:
            raise TooLarge(f"needs over {tiling.bytes * 1.25 / GIB:.0f} GiB of memory; {free / GIB:.0f} are free")
        for name, along in tiling.arguments.items():
            tile = arguments[name]
            repeats = [tiling.count if axis == along else 1 for axis in range(tile.ndim)]
            arguments[name] = as_integers(tile).repeat(repeats).view(tile.dtype)
        try:
            outputs = host.run(key, arguments)
        except OutOfMemory:
            raise TooLarge(f"the kernel needs more than the {free / GIB:.0f} GiB of memory that are free") from None
        del arguments
        return Reply(report=_odd_tiles(outputs, tiling.count, tiling.output_axes))


def _odd_tiles(outputs: list[torch.Tensor], count: int, axes: tuple[int, ...]) -> list[tuple[int, Any]]:
    along = list(zip(outputs, axes, strict=False))
    if len(outputs) != len(axes) or any(output.ndim <= axis or output.shape[axis] % count for output, axis in along):
        raise Refuted("contract", "an output has the wrong shape", f"got {[list(output.shape) for output in outputs]}")
    outputs = [output.unflatten(axis, (count, -1)).movedim(axis, 0) for output, axis in along]
    odd = set[int]()
    for tiles in map(as_integers, outputs):
        step = max(_COMPARED_ELEMENTS // tiles[0].numel(), 1)
        for start in range(0, count, step):
            odd.update(((tiles[start : start + step] != tiles[0]).flatten(1).any(1).nonzero()[:, 0] + start).tolist())
    ordered = sorted(odd)
    spread = ordered[:: max(len(ordered) // _MOST_ODD_TILES, 1)] + ordered[-1:]
    return [(index, tuple(to_numpy(output[index]).copy() for output in outputs)) for index in sorted({0, *spread})]


def burst(host: Host, key: int, call: Call, calls: Burst) -> Reply:
    arena = host.arena(key, call.poison)
    arguments = host.placed(call, arena)
    first, *others = (host.outputs(host.run(key, arguments, contended=turn % 2 == 1)) for turn in range(calls.count))
    return Reply(first, tuple(arena.faults()), overran=arena.overran, copies=tuple(others))


def at_full_size(host: Host, call: Call, arena: Arena) -> dict[str, Any]:
    """A call's guarded arguments, repeated if they are a sample."""
    if not isinstance(call.driver, Copies):
        return host.placed(call, arena)
    arrays = {name: value for name, value in call.arguments.items() if isinstance(value, np.ndarray)}
    sample = {name: to_torch(array).to(host.device) for name, array in arrays.items()}
    full = sample | repeat(sample, call.driver.repetitions)
    return {**call.arguments, **{name: arena.place(name, full.pop(name)) for name in arrays}}
