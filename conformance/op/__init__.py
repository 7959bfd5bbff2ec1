"""What an op is: its signature, its problems, and the calls through which it reaches a backend."""

from conformance.op.base import Op
from conformance.op.calls import Arguments, Call, Caller, Outputs, Refuted, Reply
from conformance.op.problem import Comparison, Hypothesis, Output, Pattern, Problem, Rng
from conformance.op.relations import Relation, shuffled
from conformance.op.verdict import Finding, Verdict

__all__ = [
    "Arguments", "Call", "Caller", "Comparison", "Finding", "Hypothesis", "Op", "Output", "Outputs", "Pattern",
    "Problem", "Refuted", "Relation", "Reply", "Rng", "Verdict", "shuffled",
]  # fmt: skip
