"""OCP microscaling ops."""

from conformance.ops.mx.dequant import MxDequant
from conformance.ops.mx.matmul import MxMatmul
from conformance.ops.mx.quant import MxQdq, MxQuant

OPS = [MxQuant(), MxDequant(), MxQdq(), MxMatmul()]
