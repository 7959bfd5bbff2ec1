"""`awq_moe` and `awq_expert_matmul`: experts whose weights are AWQ layers."""

from conformance.op.signature import Length, Operand, axis
from conformance.ops.moe.expert_matmul import ExpertMatmul, ExpertMatmulSignature
from conformance.ops.moe.family import Moe
from conformance.ops.moe.signature import MoeSignature
from conformance.ops.weights.formats import Awq


class AwqMoeSignature(Awq, MoeSignature):
    def layer(self, name: str, rows: Length, columns: Length) -> Operand:
        return Operand(self.block_format, rows, columns, name, f"{name}_scales", f"{name}_zeros", stack="experts")


class AwqMoe(Moe):
    name = "awq_moe"
    signature = AwqMoeSignature
    variant = "group_size"


class AwqExpertMatmulSignature(Awq, ExpertMatmulSignature):
    n: int = axis(128)

    @property
    def weight(self) -> Operand:
        return Operand(self.block_format, "n", "k", "weight", "scales", "zeros", stack="experts")


class AwqExpertMatmul(ExpertMatmul):
    name = "awq_expert_matmul"
    signature = AwqExpertMatmulSignature
    variant = "group_size"


OPS = [AwqMoe(), AwqExpertMatmul()]
