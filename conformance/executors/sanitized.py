"""Inside a worker under compute-sanitizer: a call on exact allocations, and the marker that ends its reports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from conformance.executors import cuda_driver, drivers
from conformance.executors.guards import Arena
from conformance.executors.memory import within_memory
from conformance.executors.sanitizer import MARKER
from conformance.op import Call, Reply

if TYPE_CHECKING:
    from conformance.executors.host import Host

_MARKER_PTX = """
.version 7.0
.target sm_50
.address_size 64
.visible .entry {name}() {{
  .shared .align 4 .b32 word;
  .reg .b32 thread;
  .reg .b64 nowhere;
  mov.u32 thread, %tid.x;
  mov.u64 nowhere, 0;
  {fault}
  ret;
}}
"""
# Each tool's fault, and the threads that it takes.
_FAULTS = {
    "memcheck": ("st.volatile.global.u32 [nowhere], thread;", 1),
    "racecheck": ("st.volatile.shared.u32 [word], thread;", 64),
}


class _ExactArena(Arena):
    """Guard bands would hide a fault from the sanitizer."""

    watches_writes = False

    def _memory(
        self, name: str, size: int, offset: int, band: int, itemsize: int, device: torch.device
    ) -> tuple[torch.Tensor, int]:
        return torch.empty(-(-(offset + size) // itemsize) * itemsize, dtype=torch.uint8, device=device), offset

    def _can_guard(self, tensor: torch.Tensor, kwargs: dict[str, Any]) -> bool:
        return False


def call_exactly(host: Host, key: int, call: Call) -> None:
    def step() -> Reply:
        arena = _ExactArena(call.poison, host.device, host.in_place(key), host.padding(key))
        host.within(arena, key, drivers.at_full_size(host, call, arena))
        return Reply()

    within_memory(step)


def mark(tool: str) -> None:
    torch.zeros(1, device="cuda")  # so that there is a context
    fault, threads = _FAULTS[tool]
    cuda_driver.run_block(_MARKER_PTX.format(name=MARKER, fault=fault), MARKER, threads)
