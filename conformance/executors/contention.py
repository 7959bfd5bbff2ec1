"""Races in a GPU kernel strike more often when its loads are slow and its warps compete with others."""

from functools import cache

import torch

# About half a millisecond, in which the host queues the kernel, so that it starts together with the other stream.
_DELAY_CYCLES = 1_000_000
_PASSES, _LEAST_BYTES = 4, 1 << 25


@cache
def _ballast(device: torch.device) -> tuple[torch.Tensor, torch.cuda.Stream]:
    size = max(2 * torch.cuda.get_device_properties(device).L2_cache_size, _LEAST_BYTES)
    return torch.zeros(size // 4, dtype=torch.int32, device=device), torch.cuda.Stream(device)


def contend(device: torch.device) -> None:
    """What is queued next finds the caches cold, and runs beside another stream that keeps the memory busy."""
    if device.type != "cuda":
        return
    ballast, other = _ballast(device)
    ballast.add_(1)
    torch.cuda._sleep(_DELAY_CYCLES)
    other.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(other):
        for _ in range(_PASSES):
            ballast.add_(1)
