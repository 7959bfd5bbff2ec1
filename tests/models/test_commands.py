from functools import partial
from pathlib import Path

import numpy as np

from conformance import Numerics
from conformance.cases import build_problems, make_case
from conformance.formats import load, store
from conformance.judging.standard import Standard
from conformance.models import windows
from conformance.op import Reply

BACKENDS = Path(__file__).parent / "kernel_backends.py"


def test_check_model_answers_for_each_backend(project):
    named = [f"--backend={BACKENDS}:{name}" for name in ("Fp8", "DropsTail", "QuantizerOnly")]
    finished = project.cli("check-model", "tiny:llama-fp8-skip-qkv", *named)
    assert finished.returncode == 1
    for said in (
        "e4m3fn:tensor x e4m3fn:tensor:static, stored as float8_e4m3fn: 8 layers",
        "Checkpoint: sound",
        "yes, Fp8 serves it",
        "no, DropsTail gets it wrong",
        "scaled_mm is not implemented",
        "no, QuantizerOnly cannot serve",
    ):
        assert said in finished.output


def test_check_model_passes_a_sound_model(project):
    finished = project.cli("check-model", "tiny:moe-awq", "--backend=torch")
    assert finished.returncode == 0, finished.output
    assert "passed: 24 layers: native, through awq_moe" in finished.output


def test_check_model_flags_a_bad_scale_and_runs_the_other_layers(project, copied):
    name = "model.layers.1.mlp.up_proj.weight_scale"
    folder = copied("llama-fp8", lambda tensors, config: tensors.update({name: np.array(np.nan, np.float32)}))
    finished = project.cli("check-model", folder, f"--backend={BACKENDS}:Fp8")
    assert finished.returncode == 1
    assert f"model.safetensors: {name} is NaN" in finished.output
    assert "passed: 13 layers" in finished.output


def test_check_model_refuses_what_it_cannot_read(project):
    finished = project.cli("check-model", "./nowhere")
    assert (finished.returncode, finished.output.strip()) == (2, "error: nowhere: there is no such file or folder")


def test_a_suite_finds_its_checkpoint_beside_it_and_counts_kernel_calls(project, copied):
    project.write("suites/mine.yaml", "suite: mine\ncases: [{op: load_checkpoint, grid: {path: [mine, missing]}}]")
    copied("llama-fp8").rename(project.path / "suites" / "mine")
    finished = project.run(f"--backend={BACKENDS}:Fp8", backends=(), suite="suites/mine.yaml")
    cases = {case["id"]: case for case in finished.cases()}
    assert cases["load_checkpoint-mine-layers"]["status"] == "passed"
    assert cases["load_checkpoint-mine-layers"]["kernel_calls"] == {"fp8_quant": 14, "scaled_mm": 14}
    assert "missing: there is no such file or folder" in cases["load_checkpoint-missing-layers"]["message"]


def test_check_model_lists_what_it_cannot_read_and_blames_nobody(project, copied):
    name = "model.layers.1.mlp.up_proj.pre_quant_scale"
    folder = copied("llama-fp8", lambda tensors, config: tensors.update({name: np.ones(256, np.float32)}))
    finished = project.cli("check-model", folder, f"--backend={BACKENDS}:Fp8", "--generate")
    assert finished.returncode == 2
    for said in ("the harness cannot read this", f"{name} is unknown", "passed: 13 layers", "Fp8 showed no fault"):
        assert said in finished.output


def test_a_large_layer_is_called_whole_and_judged_in_windows(monkeypatch):
    monkeypatch.setattr(windows, "_ELEMENTS", 1 << 12)
    (problem,) = build_problems(make_case("scaled_mm", granularity="block", m=2, n=400, k=256), 0)
    sizes = []

    def kernel(gain, call):
        """Its fault shows only at the full size."""
        a, b, a_scale, b_scale = (load(call.arguments[name]) for name in ("a", "b", "a_scale", "b_scale"))
        y = (a * a_scale.repeat(128, 1)) @ (b * b_scale.repeat(128, 0).repeat(128, 1)[: len(b)]).T
        y[:, 390:] *= gain
        sizes.append(len(b))
        return Reply((store(y, problem.params.out_dtype),))

    assert windows.examine_by_windows(problem, partial(kernel, 1), Standard(Numerics())).measure.passed
    assert set(sizes) == {400} and len(sizes) <= 2
    wrong = windows.examine_by_windows(problem, partial(kernel, 1.1), Standard(Numerics())).measure
    assert not wrong.passed and wrong.message.startswith("in n from 384")
