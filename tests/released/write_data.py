"""Write `data/` with the release, commit 983ad7c. In a full clone that has that commit checked out and installed:

PYTHONPATH=LATER_CHECKOUT/tests python -m released.write_data [PART...]
"""

# isort: skip_file
import ast
import gzip
import io
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from inspect import isclass, isfunction
from pathlib import Path
from pkgutil import resolve_name
from runpy import run_path

import numpy as np
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from conformance.selfcheck import catalogue
from conformance.suite.problems import build_problems
from conformance.suite.shipped import data_root, load_cases
from released import pins
from released.pins import DATA, USER

RELEASE, LAST_OF_EDITION_1 = "983ad7c", "429a0ff^"
ROOT = data_root()
Project = run_path(str(ROOT / "tests/conftest.py"))["Project"]
# As another processor would compute. A cause that changes under these is not pinned; its verdict still is.
OTHER_PROCESSOR = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4",
    "OPENBLAS_CORETYPE": "Nehalem",
}
MOST_SECONDS = 0.15
MOST_ELEMENTS, LEGAL_SAMPLE = 1 << 20, 3
SIGNATURES = [
    "conformance",
    "conformance.api",
    "conformance.plugin",
    "conformance.replay",
    "conformance.backends.torch:TorchOps",
    "conformance.references.checkpoint.reader:open_checkpoint",
    "conformance.ops.base",
    "conformance.ops.params",
    "conformance.checks.estimate",
    "conformance.checks.sums:dot",
    "conformance.selfcheck.shelf:Shelf",
]


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, capture_output=True).stdout


def store(name, value):
    (DATA / f"{name}.json.xz").write_bytes(lzma.compress(json.dumps(value, indent=0).encode(), preset=9))


def size(case):
    return case.op.elements(case.params)


def suites(project):
    """The suite files, and the ids that each profile adds to the one before."""
    files = {file.name: file.read_text(encoding="utf-8") for file in sorted((ROOT / "suites").glob("*.yaml"))}
    cases = load_cases()
    ids = {profile: sorted(case.id for case in cases if case.profile == profile) for profile in pins.PROFILES}
    store("suites", {"files": files, "ids": ids})


def inputs(project):
    """For each op, the smallest case of each pattern in each format and dtype, and of each value of each parameter.

    Large cases are left out, but for one of each pattern. A pattern that no shipped case has gets a suite of its own.
    """
    generated = [case for case in load_cases() if case.source is None and "path" not in case.values]
    used = {(case.op_name, case.pattern) for case in generated}
    ops = {case.op_name: case.op for case in generated}
    unused = [{"op": op, "inputs": name} for op in ops for name in ops[op].patterns if (op, name) not in used]
    suite = json.dumps({"suite": "unshipped", "cases": unused})
    smallest = {}
    for case in sorted([*generated, *load_cases([project.write("unshipped.yaml", suite)])], key=size):
        kinds = [(case.pattern, case.values.get(name)) for name in (case.op.variant, "dtype")]
        choices = [item for item in case.values.items() if case.op.parameters[item[0]].kind not in ("count", "lengths")]
        for trait in (case.pattern, *choices, *([*kinds, *case.values.items()] if size(case) <= MOST_ELEMENTS else [])):
            smallest.setdefault((case.op_name, trait), case)
    cases = {case.id: case for case in smallest.values()}
    store("inputs", {"suite": suite, "digests": {name: pins.input_digest(cases[name]) for name in sorted(cases)}})


def entry(case):
    """The entry of a suite that gives just this case."""
    values = {name: json.loads(value) if name == "expect" and value else value for name, value in case.values.items()}
    grid = {name: [value] for name, value in values.items() if value is not None}
    return {"op": case.op_name, "inputs": case.pattern, "grid": grid, "reference": case.reference, **case.tolerances}


def cases_to_pin(op, cases):
    """For each faulty kernel the first case that it fails, and for each legal one a sample of those that it claims."""
    from conformance.running.foreground import Foreground

    kernels = [kernel for kernel in catalogue.all_kernels().values() if kernel.op == op and kernel.profile == "quick"]
    backends = {kernel.name: Foreground(f"{catalogue.__name__}:{kernel.name}") for kernel in kernels}
    found = defaultdict(list)
    for case in cases:
        problems = None
        for kernel in (kernel for kernel in kernels if not (kernel.kind and found[kernel.name])):
            for method in backends[kernel.name].info.claiming(op, case.params)[0]:
                problems = problems or build_problems(case, 0)
                if method.refusal(problems[0].params):
                    continue
                if not kernel.kind or not backends[kernel.name].examine(case, method, problems, explain=False).passed:
                    found[kernel.name].append(case)
    for kernel in (kernel for kernel in kernels if not kernel.kind):
        smaller = sorted(found[kernel.name], key=size)[: len(found[kernel.name]) * 2 // 3 + 1]
        found[kernel.name] = smaller[:: -(len(smaller) // LEGAL_SAMPLE + 1)]
    return found


def verdicts(project):
    """Kernels that only a larger profile can fail take gigabytes or minutes, so only their names are pinned."""
    kernels, shipped = catalogue.all_kernels(), [case for case in load_cases() if not (case.requires or case.source)]
    found = {}
    for op in dict.fromkeys(kernel.op for kernel in kernels.values()):
        profile = "standard" if op == "load_checkpoint" else "quick"
        found |= cases_to_pin(op, [case for case in shipped if case.op_name == op and case.in_profile(profile)])
    pinned = {
        "entries": {case.id: entry(case) for cases in found.values() for case in cases},
        "kernels": {
            name: {
                "faulty": bool(kernel.kind),
                "alone": isclass(kernel.run),
                "cases": [case.id for case in found.get(name, [])],
            }
            for name, kernel in kernels.items()
        },
    }
    store("verdicts", pinned)


def causes(project):
    """Run what `verdicts` chose. A slow kernel is marked if a quicker one of its op has the same cause."""
    pinned = pins.stored("verdicts")
    (project.path / "other").mkdir()
    with ThreadPoolExecutor() as pool:
        other = pool.submit(pins.run_kernels, Project(project.path / "other"), pinned, **OTHER_PROCESSOR)
        runs = [pins.run_kernels(project, pinned), other.result()]
    seconds = {
        name: sum(runs[0][name, case]["seconds"] for case in kernel["cases"])
        for name, kernel in pinned["kernels"].items()
        if kernel["cases"]
    }
    seen = set()
    for name in sorted(seconds, key=seconds.get):
        kernel = pinned["kernels"][name]
        results = [run[name, case] for run in runs for case in kernel["cases"]]
        if (statuses := {result["status"] for result in results}) != {"failed" if kernel["faulty"] else "passed"}:
            print(f"only the name of {name} is pinned: without the cases before them, its own are {statuses}")
            kernel["cases"] = []
            continue
        said = {result.get("cause") for result in results}
        if len(said) > 1:
            print(f"the cause of {name} varies: {said}")
        kernel["cause"] = said.pop() if len(said) == 1 else None
        kind = results[0]["op"], kernel["cause"]
        kernel["slow"] = seconds[name] > MOST_SECONDS and kind in seen
        seen.add(kind)
    store("verdicts", pinned)


def stored_files(project):
    """What a user of the release keeps: results, a list of known failures, scripts and certificates."""
    shutil.copytree(USER, project.path, dirs_exist_ok=True)
    before = set(project.path.iterdir())
    activations = np.random.default_rng(0).standard_normal((2, 4, 32)).astype(np.float16)
    np.savez(project.path / "activations.npz", **{f"layer.{index}": x for index, x in enumerate(activations)})

    def command(status, line, **options):
        finished = project.cli(*line.split(), **options)
        assert finished.returncode == status, finished.output

    run = "run suite.yaml --backend vendor:Faulty"
    command(1, f"{run} -k token --results first.json")
    command(0, "known-failures first.json --out known_failures.yaml")
    run += " --known-failures known_failures.yaml"
    command(1, f"{run} --results results.json.gz")
    command(1, f"{run} --results shard-1.json --shard 1/2")
    command(1, f"{run} --results stopped.json -x")
    command(0, "bench suite.yaml --backend vendor:Faulty -k e4m3fn-token-float16 --results bench.json")
    case = "fp8_quant-e5m2-token-float16-m3-k32-normal"
    command(1, f"replay {case} --backend vendor:Faulty --script call_backend.py")
    command(1, f"replay {case} --backend vendor:Scribbling --script judge_backend.py")

    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    project.write("key.pem", private.decode())
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    project.write("vendor.pub", public.decode())
    command(0, "certify --backend vendor:Good --key key.pem --out edition-2.zip")
    with tempfile.TemporaryDirectory() as older:  # the release's code, on the suites of edition 1
        for commit, *paths in [
            (RELEASE, "conformance", "pyproject.toml"),
            (LAST_OF_EDITION_1, "suites", "suites.yaml"),
        ]:
            with tarfile.open(fileobj=io.BytesIO(git("archive", commit, *paths))) as archive:
                archive.extractall(older, filter="data")
        command(0, "certify --backend vendor:Good --out edition-1.zip", env={"PYTHONPATH": older})

    with tarfile.open(DATA / "stored.tar.xz", "w:xz") as archive:
        for file in sorted(set(project.path.iterdir()) - before):
            if file.is_file() and file.name not in ("first.json", "key.pem"):
                content = without_folder(file, project.path)
                member = tarfile.TarInfo(file.name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def without_folder(file, folder):
    """A file's bytes, with the paths in it relative to the folder that it was written in."""
    pack, unpack = (gzip.compress, gzip.decompress) if file.suffix == ".gz" else (bytes, bytes)
    return pack(unpack(file.read_bytes()).replace(f"{folder}/".encode(), b""))


def defined_names(file):
    """The public names that a module defines at its top level, or lists in `__all__`."""
    names = []
    for node in ast.parse(file.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            parts = (part for part in ast.walk(node) if isinstance(part, ast.Name))
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            assigned = [part.id for part in parts if any(part in ast.walk(target) for target in targets)]
            names += ast.literal_eval(node.value) if assigned == ["__all__"] else assigned
    return sorted({name for name in names if not name.startswith("_") or name == "__version__"})


def modules_of(package):
    names = {file: file.relative_to(package.parent).with_suffix("").parts for file in sorted(package.rglob("*.py"))}
    return {".".join(parts).removesuffix(".__init__"): defined_names(file) for file, parts in names.items()}


def names(project):
    """Every module's names; and the parameters and flags of what the manual tells users to call."""
    modules, kernels = modules_of(ROOT / "conformance"), modules_of(ROOT / "kernels/conformance_kernels")
    store("modules", modules)
    public = [name for name in SIGNATURES if ":" in name]
    for module in (*(name for name in SIGNATURES if ":" not in name), *(name for name in kernels if "._" not in name)):
        public += [f"{module}:{name}" for name in (modules | kernels)[module]]
    classes = [name for name in public if isclass(value := resolve_name(name)) and value.__module__.startswith("conf")]
    public += [f"{name}.{member}" for name in classes for member in dir(resolve_name(name)) if member[0] != "_"]
    called = [name for name in public if isfunction(resolve_name(name))]
    called += [name for name in classes if not issubclass(resolve_name(name), Exception)]
    flags = pins.command_flags()
    run_flags = sorted(set(re.findall(r"^  (--[\w-]+)", project.cli("run", "--help").output, re.MULTILINE)))
    signatures = {name: pins.parameters(name) for name in called}
    store("interface", {"names": public, "signatures": signatures, "flags": flags, "run_flags": run_flags})


if __name__ == "__main__":
    assert git("rev-parse", "HEAD").decode().startswith(RELEASE), f"{ROOT} is not at {RELEASE}"
    assert not git("status", "--porcelain", "--untracked-files=no"), f"{ROOT} has changes"
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    for part in (suites, inputs, verdicts, causes, stored_files, names):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                part(Project(Path(folder).resolve()))
