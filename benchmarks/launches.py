"""Which GPU kernels a backend launches at real models' shapes, and whether a run has launched them all.

    conformance run --profile standard --backend vllm --results run.json
    python benchmarks/launches.py vllm run.json [REGEX]

Every layer of every model is called on zeros, at each tensor parallelism and number of tokens, with each combination
of values that the method claims. Only kernels that match REGEX count.
"""

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import torch

from conformance.cases import Method
from conformance.cases.fitting import Space
from conformance.cases.sample import stored_bytes
from conformance.engine.foreground import Foreground
from conformance.executors.launches import launched_by
from conformance.executors.tensors import torch_dtype
from conformance.files.results import read_results
from conformance.op.signature import Signature

TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 2048, 4096, 8192)
# Larger calls are left out, so that several processes can share one device.
MOST_BYTES, PROCESSES = 1 << 31, 4

_backend = cache(Foreground)


def _calls(method: Method, combination: int) -> Iterator[Signature]:
    space = Space(method)
    values = space.values(combination)
    if not space.having(*space.unset_data_choices())[combination]:
        return
    for layer in {tuple(layer.items()) for layer in space.op.served()}:
        for tokens in TOKENS:
            p = space.op.signature(**values | {space.op.tokens: tokens} | dict(layer))
            if not (any(space.op.objections(p, "")) or method.refusal(p)) and stored_bytes(p) <= MOST_BYTES:
                yield p


def _launched(spec: str, method: Method, combination: int) -> set[str]:
    host, calls = _backend(spec).host, list(_calls(method, combination))

    def run(some: list[Signature]) -> None:
        for p in some:
            zeros = {
                name: torch.zeros(tensor.shape(p.size_of), dtype=torch_dtype(tensor.dtype), device="cuda")
                for name, tensor in p.input_tensors.items()
            }
            host.prepared(method.key, p.arguments() | zeros)()
        torch.cuda.empty_cache()

    traces = (launched_by(partial(run, calls[start : start + 64])) for start in range(0, len(calls), 64))
    return set[str]().union(*traces)


def main(spec: str, results: str, pattern: str = "cutlass|Marlin<") -> int:
    ran: dict[tuple[str, str], set[str]] = defaultdict(set)
    for case in read_results(Path(results)).cases:
        ran[case.op, case.method].update(name for name in case.kernels if re.search(pattern, name))
    methods, everything = _backend(spec).info.methods, set[str]().union(*ran.values())
    counted = [method for method in methods if ran[method.op, method.name]]
    jobs = [(spec, method, index) for method in counted for index in range(len(Space(method).combinations))]
    missed = set[str]()
    with ProcessPoolExecutor(PROCESSES, get_context("spawn")) as pool:
        done = zip(jobs, pool.map(_launched, *zip(*jobs, strict=True)), strict=True)
        for method, group in itertools.groupby(done, lambda pair: pair[0][1]):
            served = {name for _, names in group for name in names if re.search(pattern, name)}
            claims = " ".join(str(value) for values in method.claims.values() for value in values)
            print(f"{method.op}.{method.name} ({claims}): {len(served & everything)} of {len(served)}", flush=True)
            print("".join(f"  missed: {name}\n" for name in sorted(served - everything)), end="")
            missed |= served - everything
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
