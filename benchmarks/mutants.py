"""Score `quick` on mechanical mutants of our own kernels: one comparison, bound, constant or barrier changed.

    python benchmarks/mutants.py cpu|cuda|torch COUNT [--seed N] [-j PROCESSES] [--standard-seconds S]

A mutant counts as faulty if `quick`, compute-sanitizer or `standard` fails it. Read those that survive: most are
equivalent to the kernel, and the rest are on paths that no case takes. `cpu` and `cuda` need cmake and ninja,
and `cuda` cuobjdump.
"""

import argparse
import atexit
import contextlib
import math
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

from builds import ROOT, TARGETS, Build, architecture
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

SOURCES = {
    "cpu": ["csrc/cpu/*.cpp"],
    "cuda": ["csrc/cuda/**/*.cu", "csrc/cuda/**/*.cuh"],
    "torch": ["conformance/backends/torch/[!_]*.py"],
}
BACKENDS = {"cpu": "native", "cuda": "native-cuda", "torch": "torch"}
SWAPS = {
    " < ": " <= ", " <= ": " < ", " > ": " >= ", " >= ": " > ", " == ": " != ", " != ": " == ", " + ": " - ",
    " - ": " + ", "min(": "max(", "max(": "min(", " && ": " || ", "__syncthreads();": ";", "__syncwarp();": ";",
}  # fmt: skip
NUMBER = re.compile(r"(?<![\w.\"])\d+(?![\w.\"])")
NOT_CODE = re.compile(r'^\s*(#|//|"""|@|from |import |template|static_assert|class |def )|where=|requires=|Numerics\(')
CASE_SECONDS = 10.0
FAILURES = (*BACKEND_FAULTS, "error")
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


def sources(kind: str) -> list[Path]:
    """Without those that only another GPU runs."""
    files = sorted(file.relative_to(ROOT) for pattern in SOURCES[kind] for file in ROOT.glob(pattern))
    if kind == "cuda":
        files = [file for file in files if not file.stem.endswith("_sm80" if architecture() == "90" else "_sm90")]
    return [file for file in files if any(user.suffix != ".cuh" for user in users_of(file, files))]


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


@contextlib.contextmanager
def loaded(kind: str, place: Path) -> Iterator[BackendInfo]:
    """The backend with the library in the folder `place`, or for torch with that module."""
    pool, sanitized = pools()
    with tempfile.TemporaryDirectory() as folder:
        native = NATIVE_BACKEND.format(folder=place, name="NativeCuda" if kind == "cuda" else "Native")
        Path(folder, "backend.py").write_text(TORCH_BACKEND.format(path=place) if kind == "torch" else native)
        (backend,) = pool.inspect([f"{folder}/backend.py:Mutated"])
        try:
            yield backend
        finally:
            for each in (pool, *sanitized.values()):
                each.stop(backend.spec, gently=False)


def survey(kind: str, place: Path, tasks: Sequence[Task]) -> list[Outcome]:
    """The passes before any mutation."""
    runner, passes = Runner(pools()[0]), []
    with loaded(kind, place) as backend:
        for task in tasks:
            outcome = runner.examine(replace(task, backend=backend), explain=False)
            if outcome.status in FAILURES:
                print(f"{task.case.id} is left out, as it fails without a mutation: {outcome.message}", flush=True)
            passes.append(replace(outcome, task=task, problem=None))
    return [outcome for outcome in passes if outcome.passed]


def outcomes(
    runner: Runner, backend: BackendInfo, tasks: Sequence[Task], seconds: float = math.inf
) -> Iterator[Outcome]:
    deadline = time.monotonic() + seconds
    for task in random.Random(0).sample(tasks, len(tasks)):
        if time.monotonic() < deadline:
            yield runner.examine(replace(task, backend=backend), explain=False)


def stages(
    kind: str, backend: BackendInfo, quick: list[Outcome], ops: list[str], seconds: float
) -> Iterator[tuple[str, Outcome]]:
    (pool, sanitized), watched = pools(), list[Task]()
    if kind == "cuda":
        sanitized |= {tool: SanitizedPool(tool, pool) for tool in TOOLS if tool not in sanitized}
    runner, launched = Runner(pool, case_timeout=CASE_SECONDS), {each.task.key[::2]: each.kernels for each in quick}
    choosers, runner.traces = [Sanitizing(each, 0) for each in sanitized.values()], False
    for outcome in outcomes(runner, backend, [each.task for each in quick]):
        yield "quick", outcome
        traced = replace(outcome, kernels=launched[outcome.task.key[::2]])
        watched += [outcome.task] * any(each.is_due(traced) for each in choosers[:1])
    runner.sanitizers, runner.traces = [Sanitizing(each, 6 * CASE_SECONDS) for each in sanitized.values()], True
    yield from (("sanitize", outcome) for outcome in outcomes(runner, backend, watched, 2 * seconds))
    runner.sanitizers, runner.traces = [], False
    standard = [task for op in ops for task in tasks_for(BACKENDS[kind], op, "standard")]
    yield from (("standard", outcome) for outcome in outcomes(runner, backend, standard, seconds))


def fate(kind: str, mutant: Mutant, quick: list[Outcome], build: Build | None, seconds: float) -> tuple[str, str]:
    """The first stage that fails it, and how. Of `quick`, it meets the cases that can reach the code that changed."""
    ops = sorted({each.task.case.op_name for each in quick})
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        path = mutant.write(Path(folder))
        try:
            if build:
                build.relink(mutant.unit, Path(folder))
            backend = stack.enter_context(loaded(kind, Path(folder) if build else path))
        except (subprocess.CalledProcessError, InputError):
            return "invalid", ""
        if build and kind == "cuda" and (changed := build.changed_kernels(mutant.unit, Path(folder))) is not None:
            if not changed:
                return "same", ""
            quick = [each for each in quick if changed.intersection(each.kernels)]
            ops = sorted({each.task.case.op_name for each in quick}) or ops
        ran = stages(kind, backend, quick, ops, seconds)
        stage, failure = next((each for each in ran if each[1].status in FAILURES), ("", None))
    if failure is None:
        return "survived", f"{len(quick)} cases of quick"
    how = f"{failure.task.case.id}: {failure.message.partition(chr(10))[0][:100]}"
    return "error" if failure.status == "error" else stage, how


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=SOURCES)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-j", type=int, default=1)
    limit = "for standard, and twice that for the sanitizers; their cases come in a random order"
    parser.add_argument("--standard-seconds", type=float, default=math.inf, help=limit)
    options = parser.parse_args()
    kind, rng = options.kind, random.Random(options.seed)
    files = sources(kind)
    build = Build(ROOT / "build" / f"mutants-{kind}", TARGETS[kind]) if kind in TARGETS else None
    ops, fates = [name for name, op in all_ops().items() if not isinstance(op, ModelOp)], Counter[str]()
    with ProcessPoolExecutor(options.j, get_context("spawn")) as processes:
        fitted = processes.map(partial(tasks_for, BACKENDS[kind], profile="quick"), ops)
        if build:
            build.make(kind)
        tasks, place = [task for of_op in fitted for task in of_op], build.folder / "lib" if build else ROOT / files[0]
        shares = processes.map(partial(survey, kind, place), [tasks[start :: options.j] for start in range(options.j)])
        passes, running = [outcome for share in shares for outcome in share], {}
        print(f"without a mutation, {len(passes)} cases of quick pass", flush=True)
        for index, mutant in enumerate(rng.sample(list(all_mutants(files)), options.count)):
            users = users_of(mutant.file, files)
            units = [each for each in users if each.suffix != ".cuh"]
            mutant = replace(mutant, unit=rng.choice(units[:3]) if mutant.file.suffix == ".cuh" else mutant.file)
            names = build.entry_points(mutant.unit) if build else "".join((ROOT / each).read_text() for each in users)
            own = [op for op in ops if re.search(rf'\b{op}["(]', names)] or ops
            quick = [each for each in passes if each.task.case.op_name in own]
            running[processes.submit(fate, kind, mutant, quick, build, options.standard_seconds)] = index, mutant
        for future in as_completed(running):
            (index, mutant), (found, how) = running[future], future.result()
            fates[found] += 1
            place = f"{mutant.file}:{mutant.number}" + f" in {mutant.unit.name}" * (mutant.unit != mutant.file)
            print(f"{index:3} {found:9} {place}: {mutant.line.strip()}" + f"\n{'':14}{how}" * bool(how), flush=True)
    faulty = fates["quick"] + fates["sanitize"] + fates["standard"]
    print(f"of {faulty} faulty, quick fails {fates['quick']}, and with --sanitize {faulty - fates['standard']}")
    print(f"{fates['survived']} survive, {fates['same']} compile to the same code and {fates['invalid']} to none")
    print(f"{fates['error']} stop the harness")


if __name__ == "__main__":
    main()
