"""The arithmetic that an op cannot avoid."""

from conformance.op.params import Params

_QK_AND_V = 192 + 128


def flops(op: str, p: Params) -> int:
    """Two for each multiply-add of a matrix product, and none for an op without one."""
    if op == "mla_prefill":
        sequences = zip(p.lengths, p.key_lengths or p.lengths, strict=True)
        return int(2 * _QK_AND_V * p.heads * sum(n * keys - n * (n - 1) // 2 for n, keys in sequences))
    if op.endswith(("_mm", "_matmul", "_matvec", "_moe")):
        return int(2 * p.m * p.n * p.k * getattr(p, "topk", 1) * (3 if op == "awq_moe" else 1))
    return 0


def flop_ceiling(op: str, p: Params) -> str:
    """The kind of dense product that it is compared with."""
    eight_bits = op == "scaled_mm" or (op == "mla_prefill" and p.dtype.startswith("float8"))
    return "matmul_8_bits" if eight_bits else "matmul"
