"""Score `quick` on mechanical mutants of our own kernels: one comparison, bound, constant or barrier changed.

    python benchmarks/mutants.py cpu|cuda|torch COUNT [--seed N] [-j PROCESSES] [--standard-seconds S]

A mutant counts as faulty if `quick`, compute-sanitizer or `standard` fails it. Read those that survive: most are
equivalent to the kernel, and the rest are on paths that no case takes. `cpu` and `cuda` need cmake and ninja.
"""

import argparse
import atexit
import json
import math
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cache, cached_property
from multiprocessing import get_context
from pathlib import Path

from threadpoolctl import threadpool_limits

from conformance.cases import BackendInfo, Task, each_once, fitted_tasks, read_suites, tasks_of
from conformance.engine import Outcome, Runner
from conformance.engine.sanitizing import Sanitizing
from conformance.errors import InputError
from conformance.executors.pool import Pool
from conformance.executors.sanitizer import TOOLS, SanitizedPool
from conformance.files.results import BACKEND_FAULTS
from conformance.ops import all_ops
from conformance.ops.models import ModelOp

ROOT = Path(__file__).resolve().parents[1]
SOURCES = {
    "cpu": ["csrc/cpu/*.cpp"],
    "cuda": ["csrc/cuda/**/*.cu", "csrc/cuda/**/*.cuh"],
    "torch": ["conformance/backends/torch/[!_]*.py"],
}
BACKENDS = {"cpu": "native", "cuda": "native-cuda", "torch": "torch"}
TARGETS = {"cpu": "kernels_cpu_avx2", "cuda": "kernels_cuda"}
SWAPS = {
    " < ": " <= ", " <= ": " < ", " > ": " >= ", " >= ": " > ", " == ": " != ", " != ": " == ", " + ": " - ",
    " - ": " + ", "min(": "max(", "max(": "min(", " && ": " || ", "__syncthreads();": ";", "__syncwarp();": ";",
}  # fmt: skip
NUMBER = re.compile(r"(?<![\w.\"])\d+(?![\w.\"])")
NOT_CODE = re.compile(r'^\s*(#|//|"""|@|from |import |template|static_assert|class |def )|where=|requires=|Numerics\(')
CASE_SECONDS = 20.0
# Backends that load the mutated module or library in place of the real one.
TORCH_BACKEND = """\
import importlib.util, sys

class Finder:
    def find_spec(self, name, *_):
        if name == "conformance.backends.torch.{path.stem}":
            return importlib.util.spec_from_file_location(name, "{path}")

sys.meta_path.insert(0, Finder())
from conformance.backends.torch import Torch as Mutated
"""
NATIVE_BACKEND = """\
import os

os.environ["CONFORMANCE_KERNELS_DIR"] = "{folder}"
from conformance.backends.native import {name} as Mutated
"""


@dataclass(frozen=True)
class Mutant:
    """A changed line of a header is seen by one `unit` that includes it, so that only that is compiled again."""

    file: Path
    number: int
    line: str
    unit: Path = Path()

    def write(self, tree: Path) -> Path:
        shutil.copytree(ROOT / self.file.parts[0], tree / self.file.parts[0])
        lines = (ROOT / self.file).read_text().splitlines()
        lines[self.number - 1] = self.line
        (tree / self.file).write_text("\n".join(lines) + "\n")
        return tree / self.file


def all_mutants(files: list[Path]) -> Iterator[Mutant]:
    for file in files:
        for number, line in enumerate((ROOT / file).read_text().splitlines(), 1):
            code = "" if NOT_CODE.search(line) else line.partition("  // ")[0].partition("  # ")[0]
            edits = [(match, new) for old, new in SWAPS.items() for match in re.finditer(re.escape(old), code)]
            edits += [(match, str(int(match[0]) + 1)) for match in NUMBER.finditer(code)]
            for match, new in edits:
                yield Mutant(file, number, line[: match.start()] + new + line[match.end() :])


def users_of(file: Path, files: list[Path]) -> list[Path]:
    """The file and those that include or import it, the nearest first."""
    users = [file]
    for used in users:
        mention = re.compile(rf'include "(.*/)?{used.name}"|torch\.{used.stem}\b')
        users += [each for each in files if each not in users and mention.search((ROOT / each).read_text())]
    return users


def output(*command: object, **options: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, **options).stdout


def architecture() -> str:
    return output("nvidia-smi", "-i", 0, "--query-gpu=compute_cap", "--format=csv,noheader").strip().replace(".", "")


def sources(kind: str) -> list[Path]:
    """Without those that only another GPU runs."""
    files = sorted(file.relative_to(ROOT) for pattern in SOURCES[kind] for file in ROOT.glob(pattern))
    if kind == "cuda":
        files = [file for file in files if not file.stem.endswith("_sm80" if architecture() == "90" else "_sm90")]
    return [file for file in files if any(user.suffix != ".cuh" for user in users_of(file, files))]


@dataclass(frozen=True)
class Build:
    """The kernels as they are, and the commands that made them."""

    folder: Path
    target: str

    def make(self, kind: str) -> None:
        flags = [f"-DCONFORMANCE_{name.upper()}={'ON' if name == kind else 'OFF'}" for name in TARGETS]
        flags += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
        if kind == "cuda":
            flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={architecture()}")
        output("cmake", "-S", ROOT, "-B", self.folder, "-GNinja", *flags)
        output("cmake", "--build", self.folder, "--target", self.target)

    def commands(self) -> dict[Path, tuple[str, str]]:
        """For each unit, its command and its object."""
        entries = json.loads((self.folder / "compile_commands.json").read_text())
        found = ((Path(each["file"]), each["command"], re.search(r"-o (\S+)", each["command"])[1]) for each in entries)
        return {
            file.relative_to(ROOT): (command, to)
            for file, command, to in found
            if re.search(rf"/{self.target}.dir/.*\.o$", to)
        }

    @cached_property
    def symbols(self) -> dict[Path, str]:
        return {each: output("nm", "-C", to, cwd=self.folder) for each, (_, to) in self.commands().items()}

    def entry_points(self, unit: Path) -> str:
        """The names that the unit defines, and those of the units that call it."""
        listed, users, defined = self.symbols, [unit], set[str]()
        for used in users:
            defined |= set(re.findall(r" T (.*)", listed[used]))
            users += [
                each for each in listed if each not in users and defined & set(re.findall(r" U (.*)", listed[each]))
            ]
        return "\n".join(defined)

    def relink(self, unit: Path, tree: Path) -> None:
        """The library in `tree`, with that one unit from its sources."""
        (command, to), link = (
            self.commands()[unit],
            output("ninja", "-t", "commands", "-s", f"lib/{self.target}.so", cwd=self.folder),
        )
        both = f"{command.replace(f'{ROOT}/csrc', f'{tree}/csrc')} && {link}".replace(to, f"{tree}/unit.o")
        output("sh", "-c", both.replace(f"-o lib/{self.target}", f"-o {tree}/{self.target}"), cwd=self.folder)


@cache
def pools() -> tuple[Pool, dict[str, SanitizedPool]]:
    threadpool_limits(1)
    pool, sanitized = Pool(threads=1), dict[str, SanitizedPool]()
    atexit.register(lambda: [each.close() for each in (pool, *sanitized.values())])
    return pool, sanitized


suites = cache(read_suites)


@cache
def tasks_for(backend: str, op: str, profile: str) -> list[Task]:
    """Those that the profile adds."""
    infos, suite = pools()[0].inspect([backend]), suites()
    fixed = (case for case in suite.cases if case.op_name == op and case.in_profile(profile))
    tasks = [task for case in fixed for task in tasks_of(case, infos) if task.method and not case.source]
    tasks += [task for fit in suite.fits if fit.like.op_name == op for task in fitted_tasks(fit, infos, profile)]
    return list(
        each_once(tasks, {task.key for task in tasks_for(backend, op, "quick")} if profile != "quick" else set())
    )


def outcomes(runner: Runner, tasks: Sequence[Task], seconds: float = math.inf) -> Iterator[Outcome]:
    deadline = time.monotonic() + seconds
    for task in random.Random(0).sample(tasks, len(tasks)):
        if time.monotonic() < deadline:
            yield runner.examine(task, explain=False)


def stages(kind: str, backend: BackendInfo, ops: list[str], standard_seconds: float) -> Iterator[tuple[str, Outcome]]:
    (pool, sanitized), watched = pools(), list[Task]()
    quick, standard = (
        (replace(task, backend=backend) for op in ops for task in tasks_for(BACKENDS[kind], op, profile))
        for profile in ("quick", "standard")
    )
    if kind == "cuda":
        sanitized |= {tool: SanitizedPool(tool, pool) for tool in TOOLS if tool not in sanitized}
    runner = Runner(pool, case_timeout=CASE_SECONDS)
    choosers, runner.sanitizers = [Sanitizing(each, 0) for each in sanitized.values()], []
    for outcome in outcomes(runner, list(quick)):
        yield "quick", outcome
        watched += [outcome.task] * any(each.is_due(outcome) for each in choosers[:1])
    runner.sanitizers = [Sanitizing(each, 3 * CASE_SECONDS) for each in sanitized.values()]
    yield from (("sanitize", outcome) for outcome in outcomes(runner, watched))
    runner.sanitizers, runner.traces = [], False
    yield from (("standard", outcome) for outcome in outcomes(runner, list(standard), standard_seconds))


def fate(kind: str, mutant: Mutant, ops: list[str], build: Build | None, standard_seconds: float) -> tuple[str, str]:
    """The first stage that fails it, and how."""
    pool, sanitized = pools()
    with tempfile.TemporaryDirectory() as folder:
        path, name = mutant.write(Path(folder)), "NativeCuda" if kind == "cuda" else "Native"
        text = NATIVE_BACKEND.format(folder=folder, name=name) if build else TORCH_BACKEND.format(path=path)
        Path(folder, "backend.py").write_text(text)
        try:
            if build:
                build.relink(mutant.unit, Path(folder))
            (backend,) = pool.inspect([f"{folder}/backend.py:Mutated"])
        except (subprocess.CalledProcessError, InputError):
            return "invalid", ""
        ran = stages(kind, backend, ops, standard_seconds)
        stage, failure = next((each for each in ran if each[1].status in (*BACKEND_FAULTS, "error")), ("", None))
        for each in (pool, *sanitized.values()):
            each.stop(backend.spec, gently=False)
    if failure is None:
        return "survived", ""
    how = f"{failure.task.case.id}: {failure.message.partition(chr(10))[0][:100]}"
    return "error" if failure.status == "error" else stage, how


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=SOURCES)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-j", type=int, default=1)
    parser.add_argument("--standard-seconds", type=float, default=math.inf, help="its cases come in a random order")
    options = parser.parse_args()
    kind, rng = options.kind, random.Random(options.seed)
    files = sources(kind)
    build = Build(ROOT / "build" / f"mutants-{kind}", TARGETS[kind]) if kind in TARGETS else None
    if build:
        build.make(kind)
    ops, fates = [name for name, op in all_ops().items() if not isinstance(op, ModelOp)], Counter[str]()
    with ProcessPoolExecutor(options.j, get_context("spawn")) as processes:
        running = {}
        for index, mutant in enumerate(rng.sample(list(all_mutants(files)), options.count)):
            users = users_of(mutant.file, files)
            units = [each for each in users if each.suffix != ".cuh"]
            mutant = replace(mutant, unit=rng.choice(units[:3]) if mutant.file.suffix == ".cuh" else mutant.file)
            names = build.entry_points(mutant.unit) if build else "".join((ROOT / each).read_text() for each in users)
            own = [op for op in ops if re.search(rf'\b{op}["(]', names)] or ops
            running[processes.submit(fate, kind, mutant, own, build, options.standard_seconds)] = index, mutant
        for future in as_completed(running):
            (index, mutant), (found, how) = running[future], future.result()
            fates[found] += 1
            place = f"{mutant.file}:{mutant.number}" + f" in {mutant.unit.name}" * (mutant.unit != mutant.file)
            print(f"{index:3} {found:9} {place}: {mutant.line.strip()}" + f"\n{'':14}{how}" * bool(how), flush=True)
    faulty = fates["quick"] + fates["sanitize"] + fates["standard"]
    print(f"of {faulty} faulty, quick fails {fates['quick']}, and with --sanitize {faulty - fates['standard']}")
    print(f"{fates['survived']} survive, {fates['invalid']} do not compile, and {fates['error']} stop the harness")


if __name__ == "__main__":
    main()
