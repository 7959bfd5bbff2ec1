"""The release's cases keep their ids and their inputs, and its catalogue keeps its verdicts and causes."""

import os

import pytest
from released import pins

from conformance.files.known_failures.matching import has_cause
from conformance.files.results import CaseResult, is_inconclusive

# The release passed these, though their legal arithmetic loses the whole answer.
VACUOUS = {
    ("gguf_dequant_integer_product_in_float16", "gguf_dequant-Q6_K-to_float32-n43-k768-every_scale"),
    ("gguf_dequant_float16_stages", "gguf_dequant-Q6_K-to_float16-n43-k768-every_scale"),
    ("awq_matmul_bfloat16_parts", "awq_matmul-g128-bfloat16-m2-n64-k2048-cancelling"),
}


def cases_of(files):
    from conformance.suite.shipped import load_cases

    return {case.id: case for case in load_cases(files)}


@pytest.fixture(scope="module")
def released_cases(module_project):
    return cases_of([module_project.write(name, text) for name, text in pins.stored("suites")["files"].items()])


def test_every_released_id_is_still_shipped(project):
    shipped = project.cli("list", "--ids", "--profile=full").output.splitlines()
    assert set().union(*pins.stored("suites")["ids"].values()) - set(shipped) == set()


def test_the_released_suites_give_the_same_ids_in_the_same_profiles(released_cases):
    released = {case: profile for profile, ids in pins.stored("suites")["ids"].items() for case in ids}
    assert {case.id: case.profile for case in released_cases.values()} == released


def test_inputs_are_the_same_to_the_bit(project, released_cases):
    pinned = pins.stored("inputs")
    cases = released_cases | cases_of([project.write("unshipped.yaml", pinned["suite"])])
    assert [case for case, digest in pinned["digests"].items() if pins.input_digest(cases[case]) != digest] == []


def test_every_catalogue_kernel_is_still_a_backend():
    from conformance import Backend
    from conformance.selfcheck import catalogue

    assert all(issubclass(getattr(catalogue, name), Backend) for name in pins.stored("verdicts")["kernels"])


def test_catalogue_kernels_keep_their_verdicts_and_causes(project):
    """A `cause` is what a known-failures file matches. Where it differs between processors, none is pinned.

    Each cause of each op is always checked. With EVERY_KERNEL=1, so are the slow kernels that repeat one.
    """
    pinned = pins.stored("verdicts")
    if not os.environ.get("EVERY_KERNEL"):
        pinned["kernels"] = {name: kernel for name, kernel in pinned["kernels"].items() if not kernel.get("slow")}
    results, changes = pins.run_kernels(project, pinned), []
    for name, kernel in pinned["kernels"].items():
        for case in kernel["cases"]:
            now, status = CaseResult(**results[name, case]), "failed" if kernel["faulty"] else "passed"
            if (name, case) in VACUOUS:
                assert is_inconclusive(now)
            elif now.status != status or (kernel["cause"] and not has_cause(now, kernel["cause"])):
                changes.append(f"{name} on {case}: was {status}: {kernel['cause']}; is {now.status}: {now.message}")
    assert not changes, "\n".join(changes)
