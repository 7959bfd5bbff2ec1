"""Errors of other libraries that need more than a failed case. They come as text, and leave here as types."""

import re

import torch

from conformance.files.modules import summary

# How CUDA and ROCm word them, for a library whose context torch does not share.
_STICKY = re.compile(
    r"(an )?illegal (memory access|instruction|address)|misaligned address|device-side assert triggered"
    r"|hardware stack error|unspecified launch failure|launch timed out|uncorrectable ECC|memory access fault"
    r"|(cuda|hip)Error(Illegal\w+|MisalignedAddress|LaunchFailure|Assert)|CUDA_ERROR_(ILLEGAL_\w+|LAUNCH_FAILED)",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|bad_alloc|Cannot allocate memory")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(summary(error)))


def is_unresizable(evidence: str) -> bool:
    """Whether torch has refused to grow a tensor, since its memory is not torch's own."""
    return "not resizable" in evidence


def sticky_error(evidence: str) -> str | None:
    """The error that has ruined the device's context, if any. `evidence` is what the backend has just raised."""
    if match := _STICKY.search(evidence.partition('\n  File "')[0]):
        return match.group()
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except Exception as error:
            return str(error).partition("\n")[0]
    return None
