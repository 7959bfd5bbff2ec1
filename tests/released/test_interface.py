"""Programs and command lines that were written against the release keep working."""

import json
import os
import pkgutil
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from released import pins

RELEASED = pins.stored("interface")
CHECKOUT = Path(__file__).parents[2]


def is_there(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def accepts_the_same_calls(now, released):
    by_position = [each for each in released if each[1] != "KEYWORD_ONLY" and each[1] != "VAR_KEYWORD"]
    added_needs = [each for each in now if each not in released and each[2] is None and "VAR" not in each[1]]
    return now[: len(by_position)] == by_position and all(each in now for each in released) and not added_needs


def test_public_names_import():
    assert [name for name in RELEASED["names"] if not is_there(name)] == []


def test_functions_and_classes_keep_their_parameters_and_defaults():
    signatures = {name: (pins.parameters(name), released) for name, released in RELEASED["signatures"].items()}
    assert {name: pair for name, pair in signatures.items() if not accepts_the_same_calls(*pair)} == {}


def test_commands_keep_their_flags(project):
    now = pins.command_flags()
    for command, flags in RELEASED["flags"].items():
        assert flags.items() <= now[command].items(), command
    assert set(RELEASED["run_flags"]) - set(re.findall(r"--[\w-]+", project.cli("run", "--help").output)) == set()


def test_the_plugin_runs_suites_beside_a_projects_own_tests(project):
    project.write("conftest.py", 'pytest_plugins = ["conformance.plugin"]')
    project.write("test_own.py", "def test_own(): ...")
    backends = ["--backend=backends.py:Good", "--backend=backends.py:Doubled"]
    assert "2 failed, 7 passed" in project.cli(*backends, module="pytest").output


def test_an_op_of_ones_own_tells_a_legal_kernel_from_a_faulty_one(project):
    """The manual puts the module in `conformance/ops/`. Here that package's path is extended, in every process."""
    project.write("ops/own_op.py", (pins.USER / "own_op.py").read_text())
    shutil.copy(pins.USER / "own_kernels.py", project.path)
    project.write("site/sitecustomize.py", "import conformance.ops\nconformance.ops.__path__.append('ops')")
    project.write("own.yaml", "suite: own\ncases: {op: gain_matmul, grid: {sign: [plus, minus], relu: [true, false]}}")
    env = {"PYTHONPATH": os.pathsep.join([str(project.path / "site"), *os.environ.get("PYTHONPATH", "").split(":")])}
    backends = ["--backend=own_kernels:Plain", "--backend=own_kernels:Short"]
    run = project.run(*backends, backends=(), suite="own.yaml", env=env)
    assert run.results, run.output
    assert run.statuses("gain_matmul_plain") == ["passed"] * 4, run.output
    assert run.statuses("gain_matmul_short") == ["failed"] * 4
    assert "gain_matmul-float16-plus-m4-n8-k64-gain2-relu-normal" in [case["id"] for case in run.cases()]


def test_each_compiled_kernel_and_a_subclass_of_torch_ops_pass_a_case(project):
    import conformance_kernels

    project.add_backends("from conformance.backends.torch import TorchOps\nclass Device(TorchOps): device = 'cpu'")
    exported = [name.removeprefix("conformance_kernels:") for name in RELEASED["names"]]
    ops = {name for name in exported if name in conformance_kernels.__all__} - {"MissingLibrary", "cpu_instructions"}
    project.write("ops.yaml", json.dumps({"suite": "ops", "cases": {"op": sorted(ops)}}))
    run = project.run("--backend=native", backends=["Device"], suite="ops.yaml")
    assert run.returncode == 0 and len(ops) == 25, run.output
    for backend in ("native", "Device"):
        assert {case["op"] for case in run.cases(backend) if case["status"] == "passed"} == ops


def test_a_checkpoint_is_read_as_the_manual_shows(tmp_path):
    import ml_dtypes

    from conformance.references.checkpoint.reader import open_checkpoint

    weight = np.array([[1, -2], [0.5, 448]], ml_dtypes.float8_e4m3fn)
    tensors = {"fc.weight": weight, "fc.weight_scale": np.float32([2]), "fc.input_scale": np.float32([0.25])}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    ((name, layer),) = open_checkpoint(tmp_path).layers.items()
    weights = layer.read()
    assert (name, layer.dtype, layer.scheme.weight.format) == ("fc", "float8_e4m3fn", "e4m3fn")
    assert (weights.scale.tolist(), weights.input_scale) == ([[2]], 0.25)
    assert weights.dequantized().tolist() == [[2, -4], [1, 896]]


@pytest.mark.parametrize(
    ("variable", "function", "arguments"),
    [
        ("CONFORMANCE_CPU_ISA", "conformance_kernels:cpu_instructions", []),
        ("CONFORMANCE_KERNELS_DIR", "conformance_kernels.library:load", ["cuda"]),
        ("CONFORMANCE_VLLM_LIBS", "conformance.backends.vllm.kernels:load", []),
    ],
)
def test_variables_that_choose_a_library_are_read(monkeypatch, variable, function, arguments):
    cached = pkgutil.resolve_name(function)
    monkeypatch.setenv(variable, "nothing")
    with pytest.raises(Exception, match=f"{variable} .*nothing"):
        cached.__wrapped__(*arguments)


def test_the_cache_is_where_its_variable_says(project):
    checked = project.cli("check-model", "tiny:llama-fp8", env={"CONFORMANCE_CACHE": "kept"})
    assert list((project.path / "kept").rglob("model.safetensors")), checked.output


def test_a_keys_password_is_read_from_its_variable(project):
    locked = serialization.BestAvailableEncryption(b"secret")
    key = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked
    )
    project.write("key.pem", key.decode())
    command = ["certify", "--backend=absent.py:Backend", "--out=out.zip", "--key=key.pem"]
    assert "key.pem" in project.cli(*command, env={"CONFORMANCE_KEY_PASSWORD": "wrong"}).output
    assert "absent.py" in project.cli(*command, env={"CONFORMANCE_KEY_PASSWORD": "secret"}).output


def test_the_build_and_a_new_backends_workflow_name_their_variables(project):
    options = re.findall(r"conformance_option\((CONFORMANCE_\w+)", (CHECKOUT / "CMakeLists.txt").read_text())
    assert {"CONFORMANCE_CPU", "CONFORMANCE_CUDA", "CONFORMANCE_SANITIZE"} <= set(options)
    assert project.cli("new-backend", "acme").returncode == 0
    assert any("vars.CONFORMANCE_SOURCE" in file.read_text() for file in project.path.rglob("*.yml"))
