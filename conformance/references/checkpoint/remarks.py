"""The two things that can be said against a checkpoint, which must never be mixed up."""

from typing import Self

from conformance.references.checkpoint.tensors import Tensor


class Remark(str):
    """A message that knows the `layer` that it is about, if it is about one."""

    layer: str

    def __new__(cls, message: str, layer: str = "") -> Self:
        remark = super().__new__(cls, message)
        remark.layer = layer
        return remark

    @classmethod
    def of(cls, tensor: Tensor, problem: str, layer: str = "") -> Self:
        return cls(f"{tensor.where} {problem}", layer or tensor.name.rpartition(".")[0])


class Flaw(Remark):
    """Evidence that the checkpoint is wrong."""


class Gap(Remark):
    """Something that the harness cannot read. It says nothing of the checkpoint."""


def doubted(remark: Remark, doubt: str) -> Remark:
    """A contradiction is no evidence while there is something unknown that may explain it."""
    return Gap(f"{remark}; {doubt}", remark.layer) if doubt and isinstance(remark, Flaw) else remark
