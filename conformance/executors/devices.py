"""Errors after which a device's context is of no more use, so that only a new process helps."""

import re

import torch

# How CUDA and ROCm word them, for a library whose context torch does not share.
_STICKY = re.compile(
    r"(an )?illegal (memory access|instruction|address)|misaligned address|device-side assert triggered"
    r"|hardware stack error|unspecified launch failure|launch timed out|uncorrectable ECC|memory access fault"
    r"|(cuda|hip)Error(Illegal\w+|MisalignedAddress|LaunchFailure|Assert)|CUDA_ERROR_(ILLEGAL_\w+|LAUNCH_FAILED)",
    re.IGNORECASE,
)


def sticky_error(evidence: str) -> str | None:
    """The error that has ruined the context, if any. `evidence` is what the backend has just raised."""
    if match := _STICKY.search(evidence.partition('\n  File "')[0]):
        return match.group()
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except Exception as error:
            return str(error).partition("\n")[0]
    return None
