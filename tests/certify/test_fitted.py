"""A bundle holds the cases that are fitted to its claims."""

import json

import pytest

from conformance.cases import read_suites
from conformance.cases.suites import read_suite
from conformance.certify.assessment import assess
from conformance.certify.bundle import Refused, read_bundle
from conformance.certify.certificate import write_certificate
from conformance.certify.edition import build_edition, index_file, seal
from conformance.certify.fitted import fingerprint
from conformance.certify.issuing import bundle_files, run_edition
from conformance.certify.verifying import verify_bundle
from conformance.files.results import Results


@pytest.fixture(scope="module")
def fitting(issuer, module_project):
    """An index, its entries that fit, and a function that issues on them."""
    index = module_project.write("fitting.yaml", f'fitting: "0"\n{issuer.index.read_text()}')
    fits = read_suite(module_project.write("fit.yaml", "suite: s\ncases: [{op: fp8_quant, fit: least}]")).fits
    edition = seal(build_edition(issuer.cases.values(), index), index)

    def issue(name):
        (backend,) = issuer.pool.inspect([issuer.spec(name)])
        return assess(edition, run_edition(edition, issuer.cases, issuer.pool, backend, 60.0, fits=fits))

    return index, fits, issue


@pytest.fixture(scope="module")
def good(fitting):
    return fitting[2]("Good")


def without_a_fitted_case(assessment, *, also_listed):
    """The files of a bundle that has lost one, with its certificate made to agree where it can be."""
    runs = [Results.model_validate(json.loads(run.model_dump_json())) for run in assessment.runs]
    lost = runs[0].environment["fitted"].pop()[1] if also_listed else runs[0].environment["fitted"][-1][1]
    for run in runs:
        run.cases = [case for case in run.cases if case.id != lost]
    return bundle_files(assess(assessment.edition, runs))


def test_the_shipped_fingerprint_is_that_of_todays_fitting():
    suite = read_suites()
    edition = build_edition(suite.cases, index_file())
    assert edition.fitting == fingerprint(suite.fits, edition.rules.profile), (
        "fitting has changed: run `conformance seal`"
    )


def test_fitted_cases_count_and_verify(issuer, fitting, good):
    index, fits, _ = fitting
    verified = verify_bundle(read_bundle(issuer.packed(bundle_files(good))), index, fits=fits)
    assert sum(entry.fitted for entry in verified.certified[0].passed) >= 5
    assert write_certificate(verified, "") == write_certificate(good, "")


@pytest.mark.parametrize(
    ("also_listed", "reason"), [(False, "missing results"), (True, "its fitted cases are not those")]
)
def test_a_bundle_that_lacks_one_is_refused(issuer, fitting, good, also_listed, reason):
    bundle = read_bundle(issuer.packed(without_a_fitted_case(good, also_listed=also_listed)))
    with pytest.raises(Refused, match=reason):
        verify_bundle(bundle, fitting[0], fits=fitting[1])


def test_a_later_edition_that_fits_otherwise_still_verifies_it(issuer, fitting, good, tmp_path):
    later = tmp_path / "suites.yaml"
    later.write_text(fitting[0].read_text().replace("edition: 2", "edition: 3"))
    assert verify_bundle(read_bundle(issuer.packed(bundle_files(good))), later, fits=[]).certified


def test_a_method_that_claims_no_fixed_case_is_tested_all_the_same(fitting):
    assert any("raises NotImplementedError" in objection for objection in fitting[2]("Elusive").objections)
