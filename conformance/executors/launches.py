"""Which GPU kernels a call launches."""

import hashlib
import re
import warnings
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler

_LONGEST_NAME = 200


def launched_by(run: Callable[[], Any]) -> tuple[str, ...]:
    """Their names, each once, in order."""
    trace: Any = profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False)
    with warnings.catch_warnings(action="ignore"), trace:
        run()
    names = dict.fromkeys(event.name() for event in trace.kineto_results.events() if event.device_type().name == "CUDA")
    return tuple(short_name(name) for name in names if not name.startswith(("Memcpy", "Memset")))


def short_name(name: str) -> str:
    """Without namespaces. One that is still long, as CUTLASS's are, is cut, and a digest keeps it apart."""
    plain = re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", name)
    if len(plain) <= _LONGEST_NAME:
        return plain
    return f"{plain[:_LONGEST_NAME]}…{hashlib.sha256(name.encode()).hexdigest()[:8]}"
