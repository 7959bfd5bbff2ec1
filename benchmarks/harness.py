"""The harness beside an earlier commit, on that commit's suite files: `python benchmarks/harness.py [WORK...]`.

Needs Linux, git and psutil. Each run has an empty cache, but for Python's bytecode and the Hub's files.
"""

import argparse
import compileall
import contextlib
import ctypes
import itertools
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT, FIRST_RELEASE = Path(__file__).resolve().parents[1], "983ad7c"
_SET_CHILD_SUBREAPER = 36

# An editable install has a finder that goes before `PYTHONPATH`.
_NO_EDITABLE = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in type(f).__module__]"

PRODUCT = """
from conformance.api import Backend, implements

class Product(Backend):
    @implements("scaled_mm", format=["int8"])
    def scaled_mm(self, a, b, a_scale, b_scale, out_dtype):
        return ((a.float() @ b.float().T) * a_scale * b_scale.T).to(out_dtype)
"""
QUANTIZER = """
import torch
from conformance.api import Backend, implements

class Quantizer(Backend):
    @implements("int8_quant", scheme=["symmetric"], granularity=["token"])
    def quantize(self, x):
        scale = (x.float().abs().amax(1, keepdim=True) / 127).clamp(min=1e-38)
        return (x.float() / scale).round().clamp(-128, 127).to(torch.int8), scale
"""
LARGE = "{suite: large, cases: [{op: scaled_mm, grid: {format: int8, m: 2048, n: 4096, k: 4096}}]}"
DIFF_CASES = 140_000
_TORCH = "run {suites} --backend torch -n 2"
RUNS = {
    "quick": _TORCH,
    "awq_moe": f"{_TORCH} --profile standard --op awq_moe",
    "mla_prefill": f"{_TORCH} --profile standard --op mla_prefill",
    "standard": f"{_TORCH} --profile standard",
    "product": "run large.yaml --backend product.py:Product -n 2",
    "one_op": "run --backend quantizer.py:Quantizer --op int8_quant",  # on each commit's own suites
    "diff": "diff before.json after.json",
}


@dataclass(frozen=True)
class Cost:
    """Of a whole tree of processes. `memory` is the greatest sum of their proportional set sizes."""

    wall: float
    cpu: float
    memory: int
    last_line: str

    def __str__(self) -> str:
        return f"{self.wall:7.1f} s {self.cpu:7.1f} s of CPU {self.memory / 2**20:6.0f} MiB   {self.last_line}"


def cost_of(arguments: Sequence[str], code: Path, folder: Path) -> Cost:
    """Of one `conformance` command, with the package that lies in `code`."""
    hub = os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as printed:
        env = os.environ | {"PYTHONPATH": str(code), "XDG_CACHE_HOME": cache, "HF_HOME": str(hub)}
        cpu, started, memory = _cpu_of_children(), time.monotonic(), 0
        command = [sys.executable, "-m", "conformance", *arguments]
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=printed, stderr=printed)
        while process.returncode is None:
            memory = max(memory, _memory_of_children())
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        wall = time.monotonic() - started
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        printed.seek(0)
        last = re.sub(r" in [\d.]+s.*", "", printed.read().splitlines()[-1].strip("= "))[:60]
    return Cost(wall, _cpu_of_children() - cpu, memory, last)


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _memory_of_children() -> int:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().pss
    return total


def write_runs(earlier: Path, folder: Path) -> None:
    """A real run's cases over and over, under other backends' names; then the same, with one in fifty failing."""
    cost_of(["run", str(earlier / "suites"), "--backend=torch", "--shard=1/20", "--results=real.json"], earlier, folder)
    run = json.loads((folder / "real.json").read_bytes())
    copies = (case | {"backend": f"b{number}"} for number in itertools.count() for case in run["cases"])
    cases = list(itertools.islice(copies, DIFF_CASES))
    (folder / "before.json").write_text(json.dumps(run | {"cases": cases}))
    cases[::50] = [case | {"status": "failed", "message": "wrong values"} for case in cases[::50]]
    (folder / "after.json").write_text(json.dumps(run | {"cases": cases}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--beside", default=FIRST_RELEASE, metavar="COMMIT")
    parser.add_argument("--only", choices=["earlier", "now"])
    options = parser.parse_args()
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)  # so that the time of a process that is orphaned counts too
    with tempfile.TemporaryDirectory() as name:
        earlier, folder = Path(name, "earlier"), Path(name, "work")
        for each in (earlier, folder):
            each.mkdir()
        archive = subprocess.run(["git", "archive", options.beside], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x"], cwd=earlier, input=archive, check=True)
        (earlier / "sitecustomize.py").write_text(_NO_EDITABLE)
        (folder / "product.py").write_text(PRODUCT)
        (folder / "quantizer.py").write_text(QUANTIZER)
        (folder / "large.yaml").write_text(LARGE)
        trees = {"earlier": earlier, "now": ROOT}
        for tree in trees.values():
            compileall.compile_dir(tree / "conformance", quiet=1)
            is_found = f"import conformance; assert conformance.__file__.startswith({str(tree)!r})"
            subprocess.run([sys.executable, "-c", is_found], cwd=folder, env={"PYTHONPATH": str(tree)}, check=True)
        for work in options.works:
            if work == "diff":
                write_runs(earlier, folder)
            arguments = RUNS[work].format(suites=earlier / "suites").split()
            costs = []
            for label in [options.only] if options.only else trees:
                costs.append(cost_of(arguments, trees[label], folder))
                print(f"{work:12} {label:8}{costs[-1]}", flush=True)
            if len(costs) == 2:
                print(f"{'':20}{costs[0].wall / costs[1].wall:7.2f} × {costs[0].cpu / costs[1].cpu:7.2f} ×", flush=True)


if __name__ == "__main__":
    main()
