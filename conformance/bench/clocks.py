"""In the worker: time a call with the caches emptied before it, and measure what the device can do at best."""

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from conformance.executors.graphs import captured

_MIB = 1 << 20
_ASSUMED_CACHE, _MOST_EVICTED = 32 * _MIB, 512 * _MIB


def _cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(getattr(torch.cuda.get_device_properties(device), "L2_cache_size", _ASSUMED_CACHE))
    sizes = (file.read_text().strip() for file in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    return max((int(size[:-1]) << 10 for size in sizes if size.endswith("K")), default=_ASSUMED_CACHE)


@functools.cache
def _ballast(device: torch.device) -> torch.Tensor:
    """Reading this evicts all else. Writing it would leave dirty lines for the timed call to flush."""
    size = _MOST_EVICTED // 2 if device.type == "cuda" else 64 * _MIB
    return torch.ones(min(max(2 * _cache_bytes(device), size), _MOST_EVICTED) // 4, device=device)


class WallClock:
    """From the call to the end of `synchronize`."""

    name = "wall"
    least_samples, most_samples = 3, 200

    def __init__(self, run: Callable[[], Any], device: torch.device, synchronize: Callable[[], None]) -> None:
        self._run, self._ballast, self._synchronize = run, _ballast(device), synchronize

    def samples(self, count: int) -> list[float]:
        seconds = []
        for _ in range(count):
            self._ballast.sum()
            self._synchronize()
            started = time.perf_counter()
            result = self._run()
            self._synchronize()
            seconds.append(time.perf_counter() - started)
            del result
        return seconds


class GraphClock:
    """Between two device events around the replay of a CUDA graph, which leaves the host's time out."""

    name = "graph"
    least_samples, most_samples = 5, 50

    def __init__(self, graph: torch.cuda.CUDAGraph, device: torch.device, held: Any) -> None:
        self._graph, self._ballast, self._held = graph, _ballast(device), held

    def samples(self, count: int) -> list[float]:
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
        for _ in range(4):  # the host gets ahead, so that the device never waits for a launch
            self._ballast.sum()
        for start, end in events:
            self._ballast.sum()
            start.record()
            self._graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in events]


Clock = WallClock | GraphClock


def _captured(run: Callable[[], Any], device: torch.device) -> GraphClock | None:
    """None unless a replay writes the result: work on another stream would escape the graph, and seem free."""
    graph, result = captured(run) or (None, None)
    first = result[0] if isinstance(result, tuple | list) else result
    if graph is None or not (isinstance(first, torch.Tensor) and first.is_cuda and first.is_contiguous()):
        return None
    written = first.view(torch.uint8).zero_()
    graph.replay()
    return GraphClock(graph, device, (run, result)) if written.any() else None


def clock_for(run: Callable[[], Any], device: torch.device, synchronize: Callable[[], None], capture: bool) -> Clock:
    """Warm `run` up, and give the best clock that can time it."""
    for _ in range(2):
        run()
    synchronize()
    captured = _captured(run, device) if capture and device.type == "cuda" else None
    return captured or WallClock(run, device, synchronize)


def sample_for(clock: Clock, seconds: float) -> list[float]:
    """Samples that take about `seconds`, evictions included. A first one sets their number, or is all if it is slow."""
    started = time.perf_counter()
    if (first := clock.samples(1))[0] > 2 * seconds:
        return first
    affordable = int(seconds / (time.perf_counter() - started))
    return clock.samples(min(max(affordable, clock.least_samples), clock.most_samples))


def _median_seconds(run: Callable[[], Any], device: torch.device) -> float:
    clock = clock_for(run, device, torch.get_device_module(device).synchronize, capture=True)
    return statistics.median(clock.samples(2 * clock.least_samples + 1))


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second, by a copy far larger than the caches."""
    source = torch.rand((1024 if device.type == "cuda" else 128) * _MIB // 4, device=device)
    target = torch.empty_like(source)
    # In a CUDA graph a plain copy goes to a copy engine, which is a third slower than a kernel.
    copies = (functools.partial(target.copy_, source), functools.partial(torch.neg, source, out=target))
    return 2 * source.nbytes / min(_median_seconds(copy, device) for copy in copies)


def matmul_rate(device: torch.device, eight_bits: bool) -> float:
    """FLOP/s of torch's dense product: in float32 on a CPU, and elsewhere in bfloat16, or FP8 if asked and there."""
    size, dtype = (1024, torch.float32) if device.type == "cpu" else (4096, torch.bfloat16)
    a, b = torch.randn((2, size, size), device=device).to(dtype)
    run = functools.partial(torch.mm, a, b.T)
    if eight_bits and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9):
        fp8, one = (torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn), a.new_ones(()).float()
        run = functools.partial(
            torch._scaled_mm, a.to(fp8), b.to(fp8).T, one, one, out_dtype=dtype, use_fast_accum=True
        )
    return 2 * size**3 / _median_seconds(run, device)
