"""The signature of a fused mixture of experts."""

from conformance.formats import BlockFormat
from conformance.op import Arguments
from conformance.op.signature import DTYPE, Extent, Length, Operand, Signature, Tensor, Tensors, axis, flag
from conformance.ops.matmul.family import SAMPLE_TOKENS
from conformance.ops.moe.routing import SAMPLE_EXPERTS, Routed
from conformance.ops.quantize.scaling import Scaling
from conformance.references.numpy.gating import Gating


class _Widths(Signature):
    dtype: str = DTYPE
    m: int = axis(33, least=0)
    n: int = axis(128)
    k: int = axis(128)


class MoeSignature(_Widths, Routed, append=True):
    """`m` tokens of `k`, through `w13` to a gate and an up of `n` each, and through `w2` back to `k`."""

    expert_map: bool | None = flag()

    @property
    def block_format(self) -> BlockFormat:
        raise NotImplementedError

    def layer(self, name: str, rows: Length, columns: Length) -> Operand:
        return Operand.of(self.block_format, rows, columns, name, f"{name}_", stack="experts")

    @property
    def w13(self) -> Operand:
        return self.layer("w13", Extent("n", times=2), "k")

    @property
    def w2(self) -> Operand:
        return self.layer("w2", "k", "n")

    @property
    def gating(self) -> Gating:
        return Gating()

    def scalings(self, arguments: Arguments) -> tuple[Scaling | None, Scaling | None]:
        """How the activations are quantized before each product, if they are."""
        return None, None

    @property
    def all_experts(self) -> int:
        """Under an expert map, over half of them are elsewhere."""
        return 2 * (self.experts or 0) + 1 if self.expert_map else self.experts

    def inputs(self) -> Tensors:
        return {
            "x": Tensor(self.dtype, "m", "k"),
            **self.w13.tensors(),
            **self.w2.tensors(),
            "topk_weights": Tensor("float32", "m", "topk"),
            "topk_ids": Tensor("int32", "m", "topk", indexes="all_experts" if self.expert_map else "experts"),
            "expert_map": Tensor("int32", "all_experts", indexes="experts") if self.expert_map else None,
        }

    def outputs(self) -> Tensors:
        return {"output": Tensor(self.dtype, "m", "k")}

    def flops(self) -> int:
        return 2 * 3 * self.m * self.n * self.k * self.topk

    def independent(self) -> dict[str, int]:
        return {"m": SAMPLE_TOKENS} | ({} if self.expert_map else {"experts": SAMPLE_EXPERTS})
