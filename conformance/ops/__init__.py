"""The op families. Each module under here that has a list `OPS` is found without being named."""

from conformance.ops.registry import all_ops, get_op

__all__ = ["all_ops", "get_op"]
