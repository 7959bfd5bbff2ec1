"""Score `quick` on mechanical mutants of our own kernels: one comparison, bound, constant or barrier changed.

    python benchmarks/mutants.py cpu|cuda|torch COUNT [--seed N] [-j PROCESSES]

A mutant counts as faulty if `quick` or `standard` fails it. Read those that survive: most are equivalent to the
kernel, and the rest are on paths that no case takes. `cpu` and `cuda` need cmake and ninja.
"""

import argparse
import contextlib
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from conformance.ops import all_ops
from conformance.ops.models import ModelOp

ROOT = Path(__file__).resolve().parents[1]
SOURCES = {
    "cpu": ["csrc/cpu/*.cpp"],
    "cuda": ["csrc/cuda/**/*.cu", "csrc/cuda/**/*.cuh"],
    "torch": ["conformance/backends/torch/[!_]*.py"],
}
BACKENDS = {"cpu": "native", "cuda": "native-cuda", "torch": "backend.py:Torch"}
SWAPS = {
    " < ": " <= ", " <= ": " < ", " > ": " >= ", " >= ": " > ", " == ": " != ", " != ": " == ", " + ": " - ",
    " - ": " + ", "min(": "max(", "max(": "min(", " && ": " || ", "__syncthreads();": ";", "__syncwarp();": ";",
}  # fmt: skip
NUMBER = re.compile(r"(?<![\w.\"])\d+(?![\w.\"])")
NOT_CODE = re.compile(r'^\s*(#|//|"""|@|from |import |template|static_assert|class |def )|where=|requires=|Numerics\(')
# It loads the mutated module in place of the real one.
TORCH_BACKEND = """\
import importlib.util, sys

class Finder:
    def find_spec(self, name, *_):
        if name == "conformance.backends.torch.{stem}":
            return importlib.util.spec_from_file_location(name, {path!r})

sys.meta_path.insert(0, Finder())
from conformance.backends.torch import Torch
"""


@dataclass(frozen=True)
class Mutant:
    file: Path
    number: int
    line: str

    def write(self, tree: Path) -> Path:
        lines = (ROOT / self.file).read_text().splitlines()
        lines[self.number - 1] = self.line
        (tree / self.file).write_text("\n".join(lines) + "\n")
        return tree / self.file


def all_mutants(files: list[Path]) -> Iterator[Mutant]:
    for file in files:
        for number, line in enumerate(file.read_text().splitlines(), 1):
            code = "" if NOT_CODE.search(line) else line.partition("  // ")[0].partition("  # ")[0]
            edits = [(match, new) for old, new in SWAPS.items() for match in re.finditer(re.escape(old), code)]
            edits += [(match, str(int(match[0]) + 1)) for match in NUMBER.finditer(code)]
            for match, new in edits:
                yield Mutant(file.relative_to(ROOT), number, line[: match.start()] + new + line[match.end() :])


def ops_using(file: Path, files: list[Path]) -> list[str]:
    """Those that are named in the file, or in one that includes or imports it."""
    texts, users = {each: each.read_text() for each in files}, [file]
    for used in users:
        mention = re.compile(rf'(include "(.*/)?|torch\.){used.stem}\b')
        users += [each for each in files if each not in users and mention.search(texts[each])]
    ops = [name for name, op in all_ops().items() if not isinstance(op, ModelOp)]
    return [op for op in ops if any(re.search(rf'\b{op}["(]', texts[user]) for user in users)] or ops


def quietly(*command: object, **options: object) -> int:
    return subprocess.run(list(map(str, command)), capture_output=True, check=False, **options).returncode


def build(kind: str, tree: Path) -> bool:
    target = "kernels_cuda" if kind == "cuda" else "kernels_cpu_avx2"
    return kind == "torch" or quietly("cmake", "--build", tree / "build", "--target", target) == 0


@contextlib.contextmanager
def copied_tree(kind: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        for part in ("csrc", "conformance/backends/torch"):
            shutil.copytree(ROOT / part, tree / part)
        shutil.copy(ROOT / "CMakeLists.txt", tree)
        if kind != "torch":
            flags = [f"-DCONFORMANCE_{name.upper()}={'ON' if name == kind else 'OFF'}" for name in ("cpu", "cuda")]
            flags += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_CUDA_ARCHITECTURES=native"]
            if quietly("cmake", "-S", tree, "-B", tree / "build", "-GNinja", *flags) or not build(kind, tree):
                sys.exit("the kernels do not build as they are")
        yield tree


def fate(kind: str, tree: Path, mutant: Mutant, ops: list[str]) -> str:
    """The first profile that fails it."""
    path = mutant.write(tree)
    (tree / "backend.py").write_text(TORCH_BACKEND.format(stem=path.stem, path=str(path)))
    env = os.environ | {"OMP_NUM_THREADS": "2", "PYTHONDONTWRITEBYTECODE": "1"}
    env |= {"CONFORMANCE_KERNELS_DIR": str(tree / "build/lib")} if kind != "torch" else {}
    try:
        if not build(kind, tree):
            return "invalid"
        for profile in ("quick", "standard"):
            flags = ["-x", f"--backend={BACKENDS[kind]}", f"--profile={profile}", "--case-timeout=30"]
            flags += [f"--op={op}" for op in ops]
            if status := quietly(sys.executable, "-m", "conformance", "run", *flags, cwd=tree, env=env):
                return profile if status == 1 else "invalid"
        return "survived"
    finally:
        shutil.copyfile(ROOT / mutant.file, path)


def try_each(kind: str, files: list[Path], mutants: list[Mutant]) -> Counter[str]:
    fates = Counter[str]()
    with copied_tree(kind) as tree:
        for mutant in mutants:
            fates[found := fate(kind, tree, mutant, ops_using(ROOT / mutant.file, files))] += 1
            print(f"{found:9} {mutant.file}:{mutant.number}: {mutant.line.strip()}", flush=True)
    return fates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=SOURCES)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-j", type=int, default=1)
    options = parser.parse_args()
    files = sorted(file for pattern in SOURCES[options.kind] for file in ROOT.glob(pattern))
    drawn = random.Random(options.seed).sample(list(all_mutants(files)), options.count)
    with ThreadPoolExecutor(options.j) as threads:
        shares = (drawn[start :: options.j] for start in range(options.j))
        fates = sum(threads.map(partial(try_each, options.kind, files), shares), Counter[str]())
    faulty = fates["quick"] + fates["standard"]
    print(f"quick fails {fates['quick']} of {faulty} faulty; {fates['survived']} survive; {fates['invalid']} invalid")


if __name__ == "__main__":
    main()
