import dataclasses
import io
import tarfile
import zipfile

import pytest
from released.pins import DATA

from conformance import Numerics
from conformance.cases.shipped import data_root, load_cases, shipped_files, suite_files
from conformance.cases.suites import make_case
from conformance.certify.edition import Edition, build_edition, index_file, seal, sealed_digests
from conformance.certify.tiers import award_tiers, tier_cases
from conformance.errors import InputError
from conformance.executors.pool import Pool


@pytest.fixture(scope="module")
def shipped():
    return build_edition(load_cases(), index_file())


def test_the_shipped_suites_are_a_sealed_edition(shipped):
    assert sealed_digests(index_file()).get(shipped.number) == shipped.digest, (
        "the suites or the tiers have changed: run `conformance seal` and commit suites.yaml "
        "(with --amend if no certificate can have been issued on the current edition)"
    )


def test_a_released_edition_keeps_its_digest():
    assert sealed_digests(index_file())[1] == "d49d26a2850ac16350ad3854aefe9c5e81473635fa9c3a7038d18d221f2a11fb"


def test_the_index_lists_every_suite_file():
    assert set(shipped_files()) == set(suite_files([data_root() / "suites"]))


def test_each_tier_has_cases_of_each_of_its_ops(shipped):
    for name, tier in shipped.rules.tiers.items():
        cases = tier_cases(shipped, tier)
        for selector in tier.cases:
            assert {entry.op for entry, own in cases if own is selector} == set(selector.op), name


def test_a_released_tier_asks_for_no_feature_that_came_later(shipped):
    with tarfile.open(DATA / "stored.tar.xz") as archive:
        bundle = zipfile.ZipFile(io.BytesIO(archive.extractfile("edition-2.zip").read()))
    released = Edition.model_validate_json(bundle.read("edition.json"))

    def features(edition, name):
        cases = tier_cases(edition, edition.rules.tiers[name])
        return {(entry.op, parameter) for entry, _ in cases for parameter in entry.values.keys() - {"sampled"}}

    for name in released.rules.tiers:
        assert features(shipped, name) == features(released, name), name


def test_the_torch_backend_claims_every_tier(shipped):
    with Pool() as pool:
        (torch,) = pool.inspect(["torch"])
    assert [award.lacking for award in award_tiers(shipped, torch.methods) if award.lacking] == []


def test_each_field_of_numerics_has_a_place_in_the_precision_classes(shipped):
    loosest = shipped.rules.precision_classes[max(shipped.rules.precision_classes)]
    named = {
        *loosest.free,
        *loosest.allows,
        *loosest.at_most,
        "accumulator_bits",
        "promote_every",
        "accumulator_rounds",
    }
    assert named == {field.name for field in dataclasses.fields(Numerics)}


def test_sealing_adds_an_edition_or_amends_the_last(issuer, tmp_path):
    index = tmp_path / "suites.yaml"
    index.write_text(f"# kept\n{issuer.index.read_text()}")
    before, cases = index.read_text(), list(issuer.cases.values())
    seal(build_edition(cases[::-1], index), index)
    assert index.read_text() == before
    seal(build_edition([*cases, make_case("fp8_quant", m=1)], index), index)
    amended = seal(build_edition([*cases, make_case("fp8_quant", m=2)], index), index, amend=True)
    assert sealed_digests(index) == {1: issuer.edition.digest, 2: amended.digest}
    assert index.read_text().startswith("# kept\nedition: 2\n")


def test_an_op_joins_an_edition_when_it_is_sealed(issuer, tmp_path):
    index = tmp_path / "suites.yaml"
    index.write_text(f"ops: [fp8_quant]\n{issuer.index.read_text()}")
    cases = [make_case("fp8_quant"), make_case("moe_topk")]
    assert [entry.op for entry in build_edition(cases, index).cases] == ["fp8_quant"]
    sealed = seal(build_edition(cases, index, new_ops=True), index)
    assert build_edition(cases, index) == sealed
    assert len(sealed.cases) == 2


def test_a_misspelt_tier_is_refused(issuer, tmp_path):
    (tmp_path / "suites.yaml").write_text(issuer.index.read_text().replace("granularity:", "granulrity:"))
    with pytest.raises(InputError, match=r"suites.yaml:\d+: .*did you mean 'granularity'"):
        build_edition([], tmp_path / "suites.yaml")
