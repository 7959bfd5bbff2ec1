"""Attention ops."""

from conformance.ops.attention.prefill import MlaPrefill

OPS = [MlaPrefill()]
