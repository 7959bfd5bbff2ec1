"""The shipped suites and the manual cover every op, and released case ids stay as they are."""

import textwrap
from pathlib import Path

import pytest

from conformance.cases.shipped import data_root, load_cases, shipped_files
from conformance.ops import all_ops
from conformance.reports.signatures import signature_text

MODEL_OPS = {"load_checkpoint", "generate", "lm_eval"}
KERNEL_OPS = sorted(all_ops().keys() - MODEL_OPS)


@pytest.fixture(scope="module")
def cases():
    return load_cases()


def test_the_index_lists_every_suite_file():
    assert sorted(shipped_files()) == sorted((data_root() / "suites").glob("*.yaml"))


def test_quick_has_every_kernel_op_and_needs_no_network(cases):
    quick = [case for case in cases if case.in_profile("quick")]
    assert sorted({case.op_name for case in quick}) == KERNEL_OPS
    assert not [case.id for case in quick if case.source or case.requires]


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_the_manual_gives_each_signature(name):
    manual = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    assert textwrap.indent(signature_text(all_ops()[name]), "    ") in manual, "see `conformance list --signatures`"


@pytest.mark.parametrize(
    "case_id",
    [
        "fp8_quant-e4m3fn-tensor-float16-m11-k11-normal",
        "fp8_quant-e4m3fn-tensor-static-pad17-bfloat16-m11-k11-normal",
        "mx_qdq-mxfp4-even-bfloat16-m1-k2048-scaled_groups",
        "mx_dequant-mxfp4-to_float16-m11008-k512-scaled_groups",
        "gguf_matmul-Q4_K-float16-m2048-n256-k1024-uniform",
        "gguf_matvec-IQ1_M-float16-m1-n512-k256-uniform",
        "awq_moe-g-1-float16-m222-n2048-k1024-e64-top6-normal",
        "awq_expert_matmul-g64-float16-m512-n1024-k512-e8-top6-normal",
        "mla_prefill-bfloat16-to_bfloat16-h16-s512-normal",
    ],
)
def test_upstream_shapes_keep_their_ids(cases, case_id):
    assert case_id in {case.id for case in cases}
