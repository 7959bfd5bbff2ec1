from pathlib import Path

import numpy as np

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
