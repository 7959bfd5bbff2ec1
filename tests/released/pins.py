"""How each pinned thing is observed. `write_data` records it on the release, and the tests compare with that."""

import hashlib
import inspect
import json
import lzma
import pkgutil
from pathlib import Path

import numpy as np

DATA, USER = Path(__file__).parent / "data", Path(__file__).parent / "user"
PROFILES = ("quick", "standard", "full")


def stored(name):
    return json.loads(lzma.decompress((DATA / f"{name}.json.xz").read_bytes()))


def input_digest(case):
    """Of every argument of every call under seed 0. An argument that is unset does not count, so more can be added."""
    from conformance.suite.problems import build_problems

    digest = hashlib.sha256()
    for problem in build_problems(case, 0):
        for name, value in sorted(problem.arguments.items()):
            if isinstance(value, np.ndarray):
                digest.update(f"{name} {value.dtype.name} {value.shape}".encode() + value.tobytes())
            elif value is not None:
                digest.update(f"{name} {json.dumps(value)}".encode())
    return digest.hexdigest()[:12]


def parameters(name):
    """Those of the function or class `module:name`, each as its name, its kind and its default."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default).partition(" at 0x")[0]]
        for each in inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    ]


def command_flags():
    """For each command but `run`, whose flags are pytest's: each spelling of each flag, and whether it has a value."""
    import typer.main

    from conformance.cli import build_app

    root = typer.main.get_command(build_app())
    return {
        name: {
            flag: not (param.is_flag or param.count)
            for param in command.params
            for flag in param.opts
            if flag.startswith("-")
        }
        for name, command in {"": root, **root.commands}.items()
    }


def run_kernels(project, pins, **env):
    """The result of each kernel on each of its cases, by (kernel, id), from one `conformance run`."""
    pairs = [(name, case) for name, kernel in pins["kernels"].items() for case in kernel["cases"]]
    cases = [pins["entries"][case] for case in dict.fromkeys(case for _, case in pairs)]
    project.write("pinned.yaml", json.dumps({"suite": "pinned", "cases": cases}))
    project.write("pinned.json", json.dumps(pins["kernels"]))
    project.write("catalogued.py", (Path(__file__).parent / "catalogued.py").read_text())
    alone = [f"conformance.selfcheck.catalogue:{name}" for name, kernel in pins["kernels"].items() if kernel["alone"]]
    backends = [f"--backend={spec}" for spec in ("catalogued:Together", *alone)]
    env["OMP_NUM_THREADS"] = "1"  # so that no sum's order depends on the number of cores
    run = project.run("-pcatalogued", "-q", "--tb=no", *backends, backends=(), suite="pinned.yaml", env=env)
    assert run.results and run.results["complete"], run.output[-3000:]
    return {(case["method" if case["backend"] == "Together" else "backend"], case["id"]): case for case in run.cases()}
