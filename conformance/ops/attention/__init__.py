"""Attention ops."""

from conformance.ops.attention.merge import AttentionMerge
from conformance.ops.attention.prefill import MlaPrefill

OPS = [MlaPrefill(), AttentionMerge()]
