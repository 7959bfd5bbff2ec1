"""Fitted and explored cases, as a user meets them."""

import re
import shutil
from pathlib import Path

import pytest

BACKENDS = """
import random

from conformance.backends.torch import TorchOps

CLAIMS = dict(format=["mxfp4"], out_dtype=["bfloat16"], layouts=["contiguous"])


def decode(packed, scale):
    return TorchOps().mx_dequant(packed, scale, "mxfp4", torch.bfloat16)


class Narrow(Backend):
    @implements("mx_dequant", where="k % 96 == 0 and m > 130", **CLAIMS)
    def narrow(self, packed, scale):
        return decode(packed, scale)

    @implements("gguf_dequant", qtype=["Q4_0", "Q4_K"], out_dtype=["float32"], where="k == 96")
    def partly(self, blocks, qtype, out_dtype):
        return TorchOps().gguf_dequant(blocks, qtype, out_dtype)


class Unreachable(Narrow):
    @implements("mx_quant", where="k == 33")
    def never(self, x):
        raise NotImplementedError

    @implements("mx_qdq", where="m > 2**18 and k > 2**17")
    def vast(self, x):
        raise NotImplementedError


class Hidden(Backend):
    @implements("mx_dequant", **CLAIMS)
    def decode(self, packed, scale):
        return decode(packed, scale) * (2 if 10 <= len(packed) <= 14 and len(packed) != 11 else 1)


class Racing(Backend):
    rng = random.Random(0)

    @implements("mx_dequant", **CLAIMS)
    def decode(self, packed, scale):
        return decode(packed, scale) * (2 if len(packed) <= 4 and self.rng.random() < 1 / 50 else 1)
"""


@pytest.fixture(scope="module")
def user(module_project):
    module_project.add_backends(BACKENDS)
    module_project.write("races.yaml", "suite: races\ncases: [{op: mx_dequant, fit: races}]")
    module_project.write("least.yaml", "suite: least\ncases: [{op: mx_dequant, fit: least}]")
    return module_project


@pytest.fixture(scope="module")
def unreachable(user):
    return user.run("-q", backends=["Unreachable"], suite=None)


def test_a_narrow_method_passes_20_cases_and_the_summary_is_by_method(unreachable):
    row = re.search(r"Unreachable +mx_dequant +narrow +(\d+) ", unreachable.output)
    assert int(row[1]) == sum(c["method"] == "narrow" and c["status"] == "passed" for c in unreachable.cases()) >= 20
    assert re.search(r"gguf_dequant +partly .* qtype Q4_K\n", unreachable.output)
    assert unreachable.output.count("not claimed") == 1
    assert "---" not in unreachable.output


def test_a_method_that_no_case_can_reach_fails_the_run(unreachable):
    assert unreachable.returncode == 1
    reasons = {case["method"]: case["message"] for case in unreachable.cases() if case["status"] == "not_run"}
    assert reasons.keys() == {"never", "vast"}
    assert "no shape satisfies 'k == 33' together with the op's k % 32 == 0" in reasons["never"]
    assert "the least shape that it claims needs about" in reasons["vast"]


def test_a_filter_may_leave_it_out_and_the_summary_says_so(user):
    finished = user.run(
        "-q", "-k", "mx_dequant", "--op=mx_dequant", "--op=mx_quant", backends=["Unreachable"], suite=None
    )
    assert finished.returncode == 0, finished.output
    assert "give no case to Unreachable.partly, Unreachable.never, Unreachable.vast" in finished.output


def test_list_says_why(user):
    listed = user.cli("list", "--backend=backends.py:Unreachable", "--op=mx_quant").output
    assert re.search(r"mx_quant +never +unreachable +0 +no case can reach never: no shape satisfies", listed)


def test_explore_finds_what_the_suite_lacks_and_shrinks_it(user):
    finished = user.run("--explore=30", "-n2", backends=["Hidden"], suite="least.yaml")
    assert finished.returncode == 1
    assert finished.results["complete"]
    failed = [case for case in finished.cases() if case["status"] == "failed"]
    assert all(case["explored"] for case in failed)
    smallest = min(failed, key=lambda case: case["params"]["m"] * case["params"]["k"])
    assert smallest["params"]["k"] == 32
    replayed = user.cli(*smallest["replay"].split()[1:])
    assert replayed.returncode == 1
    assert "2× the reference" in replayed.output


def test_shards_that_explore_still_merge(user):
    for shard in (1, 2):
        flags = ("--explore=0.3", f"--shard={shard}/2")
        assert user.run(*flags, backends=["Narrow"], suite="least.yaml", results=f"{shard}.json").returncode == 0
    merged = user.cli("merge", "1.json", "2.json", "--out=all.json")
    assert merged.returncode == 0, merged.output
    assert "--explore drew" in merged.output


def test_standard_catches_a_race_in_one_call_of_50(user):
    finished = user.run("--profile=standard", backends=["Racing"], suite="races.yaml")
    races = [case for case in finished.cases() if "repeat300" in case["id"]]
    assert [case["status"] for case in races] == ["failed", "failed"]


def test_a_fitted_case_may_pass_under_a_pattern_of_known_failures_but_not_under_its_id(user):
    own = "mx_dequant-mxfp4-to_bfloat16-m1-k32-normal"
    user.write("known.yaml", f"known_failures: [{{cases: ['mx_dequant-*'], reason: a}}, {{cases: [{own}], reason: b}}]")
    finished = user.run("--known-failures=known.yaml", backends=["Hidden"], suite="least.yaml")
    assert {case["id"] for case in finished.cases() if case["status"] != "passed"} == {own}


def test_an_op_of_an_extension_needs_no_suite(project):
    shutil.copytree(Path(__file__).parents[2] / "examples" / "own_op", project.path, dirs_exist_ok=True)
    finished = project.run(
        "--extend=op.py", "--backend=backend.py:Example", "--op=embedding_bag", backends=(), suite=None
    )
    assert finished.returncode == 0, finished.output
    assert finished.statuses().count("passed") >= 20
