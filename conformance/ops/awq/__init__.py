"""Ops on AWQ's 4-bit weights."""

from conformance.ops.awq.moe import AwqMoe
from conformance.ops.awq.single import AwqDequant, AwqExpertMatmul, AwqMatmul
from conformance.ops.awq.topk import MoeTopk

OPS = [AwqMoe(), AwqDequant(), AwqMatmul(), AwqExpertMatmul(), MoeTopk()]
