"""Ops on AWQ's 4-bit weights."""

from conformance.ops.awq.moe import AwqMoe

OPS = [AwqMoe()]
