"""The matrix by model."""

import csv
import json

import pytest
from reports.samples import BLOCKS, GROUPS, cli, kernel, kernel_case, run, saved

from conformance.cases import load_cases
from conformance.models.serving.published import published_models
from conformance.ops.served import MODELS
from conformance.reports.matrix.model import Source, build_matrix
from conformance.reports.matrix.served import model_rows

QWEN = ("Qwen3 8B", "FP8 blocks")
QUANTIZER, PRODUCT = kernel_case("fp8_quant", GROUPS), kernel_case("scaled_mm", BLOCKS)
WEIGHT_ONLY = kernel_case("fp8_weight_matmul", {"format": "e4m3fn", "granularity": "block", "dtype": "bfloat16"})
PLAIN = [kernel("scaled_mm")]


def cell_of(results, model=QWEN):
    (row,) = model_rows({model: published_models()[model]}, build_matrix([Source([results])]).columns)
    return row.cells[0]


def product(status="passed", method="scaled_mm", **params):
    return kernel_case("scaled_mm", BLOCKS | params, "b", status, method=method, message="why")


@pytest.mark.parametrize(
    ("methods", "cases", "state", "note"),
    [
        (PLAIN, [PRODUCT], "passed", ""),
        # A claim is not a pass, and neither is a pass of something else.
        (PLAIN, [], "not_run", "has not run scaled_mm e4m3fn"),
        (PLAIN, [product(granularity="token")], "not_run", "has not run scaled_mm e4m3fn"),
        (PLAIN, [product(out_dtype="float16")], "not_run", "has not run scaled_mm e4m3fn"),
        (PLAIN, [product(ue8m0=True)], "not_run", "has not run scaled_mm e4m3fn"),
        (PLAIN, [PRODUCT, product("error")], "not_run", "has not run scaled_mm e4m3fn"),
        # A failure counts if it is in the call's format, on a method that claims the call.
        (PLAIN, [PRODUCT, product("crashed", out_dtype="float16", bias=True)], "failed", "fails scaled_mm e4m3fn"),
        (PLAIN, [PRODUCT, product("known_failure")], "known_failure", "known failure of scaled_mm e4m3fn"),
        (PLAIN, [PRODUCT, product("failed", granularity="token")], "passed", ""),
        (
            [*PLAIN, kernel("scaled_mm", name="b")],
            [PRODUCT, product("failed", "b")],
            "failed",
            "fails scaled_mm e4m3fn",
        ),
        ([*PLAIN, kernel("scaled_mm", name="b", where="k < 99")], [PRODUCT, product("failed", "b")], "passed", ""),
        ([], [], "partial", "lacks scaled_mm"),
        ([kernel("scaled_mm", granularity=["token"])], [], "partial", "lacks scaled_mm e4m3fn block"),
        ([kernel("scaled_mm", where="m <= 512")], [PRODUCT], "partial", "lacks scaled_mm at its shapes"),
        ([kernel("scaled_mm", where="k < 9999")], [PRODUCT], "partial", "lacks scaled_mm at its shapes"),
        (PLAIN, [product("gated")], "gated", "needs other hardware for scaled_mm e4m3fn"),
        (
            [kernel("scaled_mm") | {"requires": "sm>=100"}, kernel("fp8_weight_matmul")],
            [product("gated"), WEIGHT_ONLY],
            "passed",
            "fp8_weight_matmul in place of fp8_quant and scaled_mm",
        ),
        # It needs no fused quantizer, but would call one that is there.
        ([*PLAIN, kernel("act_quant")], [PRODUCT], "passed", ""),
        (
            [*PLAIN, kernel("act_quant")],
            [PRODUCT, kernel_case("act_quant", GROUPS | {"activation": "silu"}, status="failed")],
            "failed",
            "fails act_quant e4m3fn",
        ),
        ([kernel("scaled_mm", where="m <")], [PRODUCT], "not_run", "its results hold no claims that can be read"),
    ],
)
def test_a_model_has_passed_only_if_each_of_its_calls_is_claimed_and_has(methods, cases, state, note):
    cell = cell_of(run(QUANTIZER, *cases, methods=[kernel("fp8_quant"), *methods]))
    assert (cell.state, cell.note) == (state, note)


def test_part_of_a_run_passes_no_model():
    assert cell_of(run(QUANTIZER, PRODUCT, complete=False, methods=[kernel("fp8_quant"), *PLAIN])).state == "not_run"


def test_standard_has_a_case_for_each_call_of_each_model_and_a_part_without_an_op_is_no_pass():
    cases = [each for each in load_cases() if each.in_profile("standard") and not (each.source or each.requires)]
    passes = (kernel_case(each.op_name, each.values, each.id) for each in cases)
    methods = [kernel(op) for op in {each.op_name for each in cases}]
    columns = build_matrix([Source([run(*passes, methods=methods)])]).columns
    rows = model_rows(published_models(), columns)
    assert {row.name for row in rows} >= MODELS.keys()
    assert {row.name: (cell.state, cell.note) for row in rows for cell in row.cells if cell.state != "passed"} == {
        "DeepSeek V3.2": ("not_run", "the harness has no op for indexer"),
        "DeepSeek V4 Flash": ("not_run", "the harness has no op for indexer, attention, router"),
    }


def test_the_command_shows_our_models_or_a_users_own(tmp_path):
    results = saved(tmp_path / "r.json", run(QUANTIZER, PRODUCT, methods=[kernel("fp8_quant"), *PLAIN]))
    assert cli("matrix", results, "--by", "model", "--out", tmp_path / "m.md")[0] == 0
    text = (tmp_path / "m.md").read_text()
    assert "| Qwen3 8B | FP8 blocks | ✓ (class A) |" in text
    assert "| DeepSeek V3 | FP8 blocks | one (Box) | lacks moe |" in text

    quantized = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"model_type": "llama", "mamba_d_state": 16, "quantization_config": quantized}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cli("matrix", results, "--by", "model", "--model", tmp_path, "--out", tmp_path / "m.csv")[0] == 0
    (line,) = csv.DictReader((tmp_path / "m.csv").read_text().splitlines())
    assert (line["model"], line["state"], line["lacks"], line["no_op"]) == (str(tmp_path), "not_run", "", "Mamba")


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--model", "x"], "goes with --by model"), (["--base-url", "javascript:alert(1)"], "a folder's address")],
)
def test_flags_that_make_no_sense_are_refused(tmp_path, flags, said):
    status, output = cli("matrix", saved(tmp_path / "r.json", run(PRODUCT)), "--out", tmp_path / "m.md", *flags)
    assert status == 2 and said in output
