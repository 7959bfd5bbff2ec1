"""Capture a call as a CUDA graph."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch


def _waits_for_device(run: Callable[[], Any]) -> bool:
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def captured(run: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any] | None:
    """The graph and what its replay writes; None for a call that cannot be captured, as one that waits cannot."""
    if _waits_for_device(run):
        return None
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        with torch.cuda.stream(torch.cuda.Stream()):
            run()  # what it sets up for each stream is not part of the graph
            torch.cuda.synchronize()
            graph.capture_begin()
            try:
                result = run()
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        return graph, result
    return None
