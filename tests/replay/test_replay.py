import runpy

import numpy as np
import pytest
from typer.testing import CliRunner

from conformance.cases.ids import parse_id
from conformance.cases.shipped import load_cases
from conformance.cli import build_app
from conformance.errors import InputError
from conformance.references import JUDGE

CATALOGUE = "conformance.selfcheck.catalogue:"
TIES = "fp8_quant-e4m3fn-tensor-static-float16-m8-k256-boundaries"


def replay(case_id, kernel, *flags):
    arguments = ["replay", case_id, "--backend", CATALOGUE + kernel, *map(str, flags)]
    return CliRunner().invoke(build_app(), arguments, catch_exceptions=False)


def run_script(path, mended=None):
    """Its exit status; with a `mended` kernel in place of the faulty one, if that is given."""
    if mended:
        path.write_text(path.read_text().replace(*mended))
    return runpy.run_path(str(path))["main"]()


def test_every_plain_kernel_id_spells_out_its_case():
    cases = [case for case in load_cases() if "layout" in case.values and not (case.source or case.tolerances)]
    for case in (case for case in cases[::7] if case.reference == JUDGE):
        assert parse_id(case.id).values == case.values


def test_exit_status_tells_passed_failed_and_not_run():
    results = [replay(TIES, f"fp8_quant_{name}") for name in ("plain", "ties_away", "zero_group")]
    assert [result.exit_code for result in results] == [0, 1, 2]
    assert "passed" in results[0].output
    assert "rounds ties away from zero" in results[1].output
    assert "granularity tensor is not claimed" in results[2].output


def test_a_failure_shrinks_to_one_element_and_its_script_fails_until_the_kernel_is_mended(tmp_path, capsys):
    script = tmp_path / "bug.py"
    result = replay(TIES, "fp8_quant_ties_away", "--shrink", "--script", script)
    assert "x: float16[1, 1]" in result.output
    assert np.load(tmp_path / "bug.npz")["x"].shape == (1, 1)
    smaller = result.output.partition("smallest case that fails: ")[2].split()[0]
    assert smaller != TIES and replay(smaller, "fp8_quant_ties_away").exit_code == 1
    assert run_script(script) == 1
    assert "1 of 1 elements are wrong" in capsys.readouterr().out
    assert run_script(script, ("ties_away", "plain")) == 0


@pytest.mark.parametrize(
    ("case_id", "op", "fault"),
    [
        ("gguf_matmul-Q5_1-float16-m3-n8-k256-sliced-normal", "gguf_matmul", "row_stride"),
        ("fp8_quant-e4m3fn-tensor-float16-m11-k11-normal", "fp8_quant", "overrun"),
        ("mx_quant-mxfp4-floor-float16-m8-k256-normal", "mx_quant", "nibbles_swapped"),
        ("mla_prefill-bfloat16-to_bfloat16-h2-s9+3-normal", "mla_prefill", "sees_next_key"),
    ],
)
def test_scripts_keep_layouts_memory_faults_and_packed_outputs(tmp_path, case_id, op, fault):
    script = tmp_path / "bug.py"
    assert replay(case_id, f"{op}_{fault}", "--shrink", "--script", script).exit_code == 1
    assert run_script(script) == 1
    mended = "chunks_merged" if op == "mla_prefill" else "plain"
    assert run_script(script, (f"{op}_{fault}", f"{op}_{mended}")) == 0


def test_mistakes_are_named_and_nothing_is_overwritten(tmp_path):
    with pytest.raises(InputError, match=f"did you mean {TIES}"):
        replay(TIES[:-1], "fp8_quant_plain")
    with pytest.raises(InputError, match="did you mean 'kernel'"):
        replay(TIES, "fp8_quant_plain", "--method", "kernal")
    (mine := tmp_path / "mine.py").write_text("precious")
    with pytest.raises(InputError, match="replay did not write it"):
        replay(TIES, "fp8_quant_ties_away", "--script", mine)
    assert mine.read_text() == "precious"


def test_a_crash_is_shrunk_too(project):
    project.add_backends(
        """
        import os

        class Aborts(Good):
            def quantize(self, x, format, granularity):
                if len(x) > 2:
                    os.abort()
                return quantize(x, format, granularity)
        """
    )
    case_id = "fp8_quant-e4m3fn-tensor-float16-m12-k4-normal"
    finished = project.cli("replay", case_id, "--backend", "backends.py:Aborts", "--shrink", "--script", "bug.py")
    assert finished.returncode == 1
    assert "crashed" in finished.output and "SIGABRT" in finished.output
    assert "smallest case that fails: fp8_quant-e4m3fn-tensor-float16-m3-k1-normal" in finished.output
    assert np.load(project.path / "bug.npz")["x"].shape == (3, 1)
