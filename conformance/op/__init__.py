"""What an op is: its signature, its problems, and the calls through which it reaches a backend."""

from .base import Op
from .batches import Rebatch
from .calls import (
    POISONS,
    Arguments,
    Burst,
    Call,
    Caller,
    Copies,
    Fence,
    OutOfMemory,
    Output,
    Outputs,
    Refuted,
    Repetition,
    Reply,
    Sequel,
    Sweep,
    Tiling,
    TooLarge,
)
from .problem import Comparison, Hypothesis, Pattern, Problem, Rng
from .relations import Relation, scaled_exactly, shuffled
from .verdict import LEAST_EVIDENCE, Finding, Verdict
