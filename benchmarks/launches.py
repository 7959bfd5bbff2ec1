"""Which GPU kernels a backend launches at real models' shapes, and whether a run has launched them all.

    conformance run --profile standard --backend vllm --results run.json
    python benchmarks/launches.py vllm run.json [REGEX]

Every layer of every model is called on zeros, at each tensor parallelism and number of tokens, with each combination
of values that the method claims. Only kernels that match REGEX count.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import torch

from conformance.cases import Case, Declined, Method, Task
from conformance.cases.fitting import Space
from conformance.engine.foreground import Foreground
from conformance.executors.launches import launched_by
from conformance.executors.tensors import torch_dtype
from conformance.files.results import read_results
from conformance.gating.hardware import usable_cores
from conformance.op.signature import Signature

TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 2048, 4096, 8192)
# Greater results are left out, so that several processes can share one device.
MOST_ELEMENTS = 1 << 29

_backend = cache(Foreground)


def _calls(method: Method, combination: int) -> Iterator[Signature]:
    space = Space(method)
    for layer in {tuple(layer.items()) for layer in space.op.served()}:
        for tokens in TOKENS:
            p = space.op.signature(**space.values(combination) | {space.op.tokens: tokens} | dict(layer))
            is_small = all(tensor.elements(p.size_of) <= MOST_ELEMENTS for tensor in p.output_tensors.values())
            if is_small and not (any(space.op.objections(p, "")) or method.refusal(p)):
                yield p


def _launched(spec: str, method: Method, combination: int) -> set[str]:
    backend, calls = _backend(spec), list(_calls(method, combination))
    try:
        for p in calls[:1]:
            backend.runner.admit(Task(Case(method.op, vars(p)), backend.info, method))
    except Declined:
        return set()

    def run() -> None:
        for p in calls:
            zeros = {
                name: torch.zeros(tensor.shape(p.size_of), dtype=torch_dtype(tensor.dtype), device="cuda")
                for name, tensor in p.input_tensors.items()
            }
            backend.host.prepared(method.key, p.arguments() | zeros)()

    names = set(launched_by(run))
    torch.cuda.empty_cache()
    return names


def main(spec: str, results: str, pattern: str = "cutlass|Marlin<") -> int:
    ran: dict[tuple[str, str], set[str]] = defaultdict(set)
    for case in read_results(Path(results)).cases:
        ran[case.op, case.method].update(case.kernels)
    dense = [each for each in _backend(spec).info.methods if (each.op, each.name) in ran and _is_dense_product(each)]
    jobs = [(spec, method, index) for method in dense for index in range(len(Space(method).combinations))]
    served: dict[tuple[str, str], set[str]] = defaultdict(set)
    with ProcessPoolExecutor(min(usable_cores(), 8), get_context("spawn")) as pool:
        for (_, method, _), names in zip(jobs, pool.map(_launched, *zip(*jobs, strict=True)), strict=True):
            served[method.op, method.name].update(name for name in names if re.search(pattern, name))
    for key, names in served.items():
        print(f"{'.'.join(key)}: the run launched {len(names & ran[key])} of {len(names)} kernels")
        print("".join(f"  missed: {name}\n" for name in sorted(names - ran[key])), end="")
    return int(any(names - ran[key] for key, names in served.items()))


def _is_dense_product(method: Method) -> bool:
    """Zeros would send every token to one expert."""
    p = Space(method).op.bind()
    return p.flops() > 0 and p.fields.keys() >= {"m", "n", "k"} and not any(tensor.indexes for tensor in p.tensors)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
