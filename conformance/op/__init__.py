"""What an op is: its signature, its problems, and the calls through which it reaches a backend."""

from .base import Op
from .calls import POISONS, Arguments, Call, Caller, OutOfMemory, Outputs, Refuted, Reply, Sweep, Tiling, TooLarge
from .problem import Comparison, Hypothesis, Output, Pattern, Problem, Rng
from .relations import Relation, scaled_exactly, shuffled
from .verdict import LEAST_EVIDENCE, Finding, Verdict
