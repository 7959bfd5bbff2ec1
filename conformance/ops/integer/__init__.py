"""INT8 and INT4 quantizers and their decoder."""

from conformance.ops.integer.dequant import Int4Dequant
from conformance.ops.integer.quant import Int4Quant, Int8Quant

OPS = [Int8Quant(), Int4Quant(), Int4Dequant()]
