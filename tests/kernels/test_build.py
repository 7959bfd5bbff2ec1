"""What an install does on a machine that lacks a compiler, or is not Linux."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from conformance.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cmake(tmp_path):
    """Runs CMake where CXX names no compiler. Gives its status, and its output on one line."""
    if not shutil.which("cmake"):
        pytest.skip("there is no cmake")

    def run(*arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CONFORMANCE_")}
        environment |= {"CXX": str(tmp_path / "absent"), "CONFORMANCE_CUDA": "OFF", **variables}
        configure = ["-S", ROOT, "-B", tmp_path / "build", f"-DPython_EXECUTABLE={sys.executable}"]
        done = subprocess.run(["cmake", *(arguments or configure)], env=environment, capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return run


@pytest.mark.parametrize("variables", [{}, {"CONFORMANCE_CPU": "OFF"}])
def test_without_a_compiler_the_harness_installs_alone(cmake, tmp_path, variables):
    status, output = cmake(**variables)
    assert status == 0, output
    assert ("No C++20 compiler" in output) == (not variables)
    assert cmake("--install", tmp_path / "build", "--prefix", tmp_path / "site")[0] == 0
    assert (tmp_path / "site/conformance/data/suites.yaml").is_file()
    assert not list((tmp_path / "site").rglob("*.so"))


@pytest.mark.parametrize("option", ["CONFORMANCE_CPU", "CONFORMANCE_CUDA"])
def test_kernels_that_were_asked_for_need_a_compiler(cmake, option):
    status, output = cmake(**{option: "ON"})
    assert status != 0
    assert f"{option}=ON needs a C++20 compiler" in output


def test_a_compiler_that_lacks_cxx20_counts_as_none(cmake, tmp_path):
    old = tmp_path / "old-c++"
    old.write_text('#!/bin/sh\nexec c++ "$@" -std=c++17\n')
    old.chmod(0o755)
    status, output = cmake(CXX=str(old))
    assert status == 0 and "No C++20 compiler" in output, output


def test_a_compiler_that_is_installed_later_is_found(cmake, tmp_path):
    assert "No C++20 compiler" in cmake()[1]
    status, output = cmake(CXX="c++")
    assert status == 0, output
    assert (tmp_path / "build/csrc/cpu").is_dir()


def test_the_kernels_are_built_against_the_oldest_tvm_ffi_that_they_run_under():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (built,) = (line for line in project["build-system"]["requires"] if "tvm-ffi" in line)
    (needed,) = (line for line in project["project"]["dependencies"] if "tvm-ffi" in line)
    assert built == needed.split(",")[0].replace(">=", "==")


def test_windows_is_told_what_to_use(monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(sys, "platform", "win32")
        main()
    assert "WSL 2" in capsys.readouterr().err
