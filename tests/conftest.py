"""Fixtures for using the product as a user does: files in a folder of their own, and the command line."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

TINY_SUITE = """\
suite: tiny
cases:
  - op: fp8_quant
    grid: {format: [e4m3fn, e5m2], granularity: [tensor, token], m: 3, k: 32}
"""

# `Good` is right; `Doubled` is wrong on e5m2, which is two of the tiny suite's four cases.
BACKENDS = """\
import torch

from conformance import Backend, Numerics, Unavailable, implements


def quantize(x, format, granularity):
    dtype = getattr(torch, f"float8_{format}")
    top, x = torch.finfo(dtype).max, x.float()
    amax = x.abs().amax(dim=(0, 1) if granularity == "tensor" else 1, keepdim=True)
    scale = (amax / top).clamp(min=torch.finfo(torch.float32).tiny)
    return (x / scale).clamp(-top, top).to(dtype), scale


class Good(Backend):
    name = "good"

    @implements("fp8_quant", granularity=["tensor", "token"], where="m > 0")
    def quantize(self, x, format, granularity):
        return quantize(x, format, granularity)


class Doubled(Good):
    name = "doubled"

    def quantize(self, x, format, granularity):
        q, scale = quantize(x, format, granularity)
        return q, scale * 2 if format == "e5m2" else scale
"""


@dataclass
class Finished:
    """A command that has ended. `output` is stdout and stderr together; `results` is the parsed results file."""

    returncode: int
    output: str
    results: dict | None = None

    def statuses(self, backend=None):
        return [case["status"] for case in self.cases(backend)]

    def cases(self, backend=None):
        return [case for case in self.results["cases"] if backend in (None, case["backend"])]


class Project:
    """A user's folder, outside the checkout, that holds `tiny.yaml` and `backends.py`."""

    def __init__(self, path: Path):
        self.path = path
        self.write("tiny.yaml", TINY_SUITE)
        self.write("backends.py", BACKENDS)

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def add_backends(self, text):
        """Add classes to `backends.py`. They can build on `Good` and `quantize`."""
        with (self.path / "backends.py").open("a", encoding="utf-8") as file:
            file.write("\n\n" + textwrap.dedent(text))

    def start(self, *arguments, module="conformance", env=None, **options):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        return subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=self.path,
            env={**inherited, "COLUMNS": "200", **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def cli(self, *arguments, **options):
        """`conformance ARGUMENTS`. Commands that start a worker take a few seconds, to import torch."""
        with self.start(*arguments, **options) as process:
            try:
                output = process.communicate(timeout=600)[0]
            finally:
                process.kill()
        return Finished(process.returncode, output)

    def run(self, *arguments, backends=("Good",), suite="tiny.yaml", results="results.json", **options):
        """`conformance run` on classes of `backends.py`, with the results read back."""
        named = [f"--backend=backends.py:{name}" for name in backends]
        finished = self.cli("run", *([suite] if suite else []), *named, f"--results={results}", *arguments, **options)
        if (self.path / results).is_file():
            finished.results = json.loads((self.path / results).read_bytes())
        return finished


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    """The same, shared by a module's tests, so that one run can serve several of them."""
    return Project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def shared_pool():
    """torch is imported once for all tests that use `Runner` directly."""
    from conformance.executors.pool import Pool

    with Pool(threads=1) as shared:
        yield shared


@pytest.fixture(scope="module")
def pool(shared_pool):
    """How one module's workers end is no result of the next."""
    yield shared_pool
    shared_pool.stop_all()
    shared_pool.late_faults.clear()
