"""The smallest error of gain that the fixed `quick` cases of `moe` fail, in each format.

    python benchmarks/moe_gain.py

The kernel declares its bfloat16 intermediates, as real ones do. Its sum is multiplied before the last rounding.
"""

from collections import defaultdict

import numpy as np

from conformance.api import Numerics
from conformance.cases.inputs import build_problems
from conformance.cases.shipped import load_cases
from conformance.executors.tensors import to_numpy, to_torch
from conformance.judging.standard import Standard
from conformance.op import Problem
from conformance.selfcheck.kernels.moe import AnyMoe

_ERRORS = (0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)


def _fails(problem: Problem, gain: float) -> bool:
    given = {name: to_torch(each) if isinstance(each, np.ndarray) else each for name, each in problem.arguments.items()}
    given["routed_scale"] = gain * (given["routed_scale"] or 1)
    return not Standard(Numerics(intermediates="bfloat16")).judge(problem, (to_numpy(AnyMoe("own")(**given)),)).passed


def main() -> None:
    least: dict[str, dict[bool, float]] = defaultdict(dict)
    for case in (case for case in load_cases() if case.op_name == "moe" and case.in_profile("quick")):
        problem = build_problems(case.changed(dtype="bfloat16"), 0)[0]
        p = problem.params
        row = least[f"{p.format}, {p.granularity}; activations {p.a_format or 'not quantized'}"]
        seen = (error for error in _ERRORS if _fails(problem, 1 + error) and _fails(problem, 1 - error))
        row[problem.dense] = min(row.get(problem.dense, np.inf), next(seen, np.inf))
    print("| Weights; activations | With probes | On random data alone |\n|---|---|---|")
    for name, row in least.items():
        print(f"| {name} | {min(row.values()):.1%} | {f'{row[True]:.1%}' if True in row else ''} |")


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
