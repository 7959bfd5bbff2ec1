"""Install the package that `new-backend` writes and the example, as a vendor would, and run them."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from reports.samples import cli

EXAMPLE = Path(__file__).parents[2] / "examples" / "acme"


def installed(project, package):
    """The environment in which `package` is installed."""
    site = project.path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site, package], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}


def test_the_new_package_installs_and_passes_its_own_workflow(project):
    assert cli("new-backend", "acme-npu", "--out", project.path)[0] == 0
    env = installed(project, project.path)
    workflow = yaml.safe_load((project.path / ".github/workflows/conformance.yml").read_text())
    lines = [line for step in workflow["jobs"]["conformance"]["steps"] for line in step.get("run", "").splitlines()]
    run, *reports = (shlex.split(line)[1:] for line in lines if line.startswith("conformance "))
    for command in ([*run, "--op", "fp8_quant"], *reports):
        finished = project.cli(*command, env=env)
        assert finished.returncode == 0, finished.output
    assert "| fp8_quant | ◐ |" in (project.path / "matrix.md").read_text()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_example_installs_and_earns_a_certificate_that_can_be_rerun(project):
    env = installed(project, shutil.copytree(EXAMPLE, project.path / "acme", ignore=shutil.ignore_patterns("build")))
    # Its plain loops would take minutes over real models' layers.
    source = project.path / "site/acme_backend/__init__.py"
    small = "k <= 256 and m <= 8 or k == 512 and m == 33"
    source.write_text(source.read_text().replace("layouts=", f'where="{small}", layouts='))
    # A vendor need not have the optional packages. This one, which takes long to import, is made to look too old.
    project.write("site/amd_quark-0.1.dist-info/METADATA", "Name: amd-quark\nVersion: 0.1")
    issued = project.cli("certify", "--backend", "acme", "--out", "acme.zip", env=env)
    assert issued.returncode == 0, issued.output
    status, output = cli("verify", project.path / "acme.zip", "--show")  # where acme is not installed
    assert status == 0 and "library acme 1.0.0" in output and "requires amd-quark" in output, output
    for heading in ("fp8_quant: quantize", "gguf_matmul: matmul", "gguf_matvec: matmul"):
        assert f"### {heading}" in output
    repeated = project.cli("verify", "acme.zip", "--rerun", "--sample", "6", env=env)
    assert repeated.returncode == 0 and "6 repeated here, and all passed" in repeated.output


@pytest.mark.parametrize("name", ["../up", "9lives", "two words", "a--b", "", "x" * 41, "torch"])
def test_a_bad_name_is_refused(tmp_path, name):
    status, output = cli("new-backend", name, "--out", tmp_path)
    assert status == 2 and name in output and not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "known_failures.yaml").write_text("mine")
    status, output = cli("new-backend", "acme", "--out", tmp_path)
    assert status == 2 and "known_failures.yaml exists" in output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
