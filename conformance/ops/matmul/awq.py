"""`awq_matmul`: activations against one AWQ layer."""

from conformance.op.signature import Operand, axis
from conformance.ops.matmul.weight_only import WeightMatmul, WeightMatmulSignature
from conformance.ops.weights.formats import Awq


class AwqMatmulSignature(Awq, WeightMatmulSignature):
    n: int = axis(128)

    @property
    def weight(self) -> Operand:
        return Operand(self.block_format, "n", "k", "weight", "scales", "zeros")


class AwqMatmul(WeightMatmul):
    name = "awq_matmul"
    signature = AwqMatmulSignature
    variant = "group_size"


OPS = [AwqMatmul()]
