"""Call `native-cuda` on the suites' inputs, for compute-sanitizer to watch.

    compute-sanitizer --tool memcheck python benchmarks/sanitize.py [--shard 1/4] [--op NAME]...

Each tensor gets an allocation of its exact size: the guard bands of a suite would hide a fault from the sanitizer.
"""

import argparse
import os
from collections.abc import Iterator

import numpy as np
import torch

from conformance.cases.case import Case
from conformance.cases.inputs import build_problems
from conformance.cases.shipped import load_cases
from conformance.executors.host import Host
from conformance.executors.tensors import to_torch, torch_dtype
from conformance.gating import hardware, requires
from conformance.ops.models import ModelOp

BACKEND = "native-cuda"
MOST_ELEMENTS = 1 << 18


def chosen_cases(ops: list[str] | None) -> Iterator[Case]:
    """One case for each set of parameters in `quick`, and for each small one in `standard`."""
    seen = set()
    for case in load_cases():
        if (
            isinstance(case.op, ModelOp)
            or case.source
            or case.values.get("layout")
            or (ops and case.op_name not in ops)
        ):
            continue
        small = case.in_profile("standard") and case.op.elements(case.params) <= MOST_ELEMENTS
        if (small or case.in_profile("quick")) and (key := (case.op_name, repr(case.values))) not in seen:
            seen.add(key)
            yield case


def on_device(name: str, value: object) -> object:
    if isinstance(value, np.ndarray):
        return to_torch(np.ascontiguousarray(value)).cuda()
    return torch_dtype(value) if name == "out_dtype" else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shard", default="1/1")
    parser.add_argument("--op", action="append")
    options = parser.parse_args()
    shard, shards = map(int, options.shard.split("/"))

    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    host = Host()
    info = host.inspect(BACKEND)
    host.start(BACKEND, 1)
    facts = hardware.this_host(tuple(map(hardware.gpu_from_torch, host.gpus()))).facts()
    calls = 0
    for case in list(chosen_cases(options.op))[shard - 1 :: shards]:
        for method in info.claiming(case.op_name, case.params)[0]:
            if method.requires and requires.parse(method.requires).unmet(facts, None):
                continue
            arguments = build_problems(case, 0)[0].arguments
            print(case.id, method.name, flush=True)
            host.prepared(method.key, {name: on_device(name, value) for name, value in arguments.items()})()
            torch.cuda.synchronize()
            calls += 1
    print(f"{calls} calls")


if __name__ == "__main__":
    main()
