import gzip
import json
import random
import zipfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from reports.samples import cli

from conformance.cases.suites import make_case
from conformance.certify import bundle, signing
from conformance.certify.bundle import Refused, read_bundle
from conformance.certify.edition import build_edition, seal
from conformance.certify.verifying import verify_bundle
from conformance.errors import InputError

RUNS = ("results.json", "fresh-1.json", "fresh-2.json")


def edit(files, names, change):
    for name in names:
        data = json.loads(files[name])
        change(data)
        files[name] = json.dumps(data).encode()


def first_pass(run):
    return next(case for case in run["cases"] if case["status"] == "passed")


def without_e5m2(data):
    data["cases"] = [case for case in data["cases"] if "e5m2" not in case["id"]]


def all_gated(run):
    for case in run["cases"]:
        if case["method"] == "quantize" and "e5m2" in case["id"]:
            case["status"] = "gated"


def methods(run):
    return run["backends"]["vendor"]["methods"]


@pytest.mark.parametrize(
    ("names", "change", "reason"),
    [
        (RUNS[:1], lambda run: run["cases"].remove(first_pass(run)), "missing results of quantize"),
        (RUNS[2:], lambda run: run["cases"].remove(first_pass(run)), "missing results of quantize"),
        (RUNS, without_e5m2, "missing results"),
        ([*RUNS, "edition.json"], without_e5m2, "not those of edition 1"),
        (["edition.json"], lambda data: data["rules"]["tiers"]["small"].update(title="All"), "not those of edition"),
        (["edition.json"], lambda data: data.update(number=7), "newer than this release"),
        *[
            (RUNS[:1], lambda run, status=status: first_pass(run).update(status=status), f"quantize.*{status}")
            for status in ("failed", "known_failure", "unsupported", "gated", "unavailable", "not_run", "error")
        ],
        (RUNS, all_gated, "did not run .* that it claims"),
        (RUNS[:1], lambda run: first_pass(run).update(share=3.0), "over its limit"),
        (RUNS[:1], lambda run: first_pass(run).update(op="awq_moe"), "another backend, op or seed"),
        (RUNS[:1], lambda run: run["cases"].append(first_pass(run) | {"id": "more"}), "do not call for"),
        (RUNS[:1], lambda run: run["cases"].append(first_pass(run)), "2 results"),
        (RUNS[:1], lambda run: run.update(complete=False), "cut short"),
        (RUNS[1:2], lambda run: run["environment"].update(seed=0), "2 fresh seeds"),
        (RUNS, lambda run: methods(run)[0].update(claims={}, accepts=["x", "group_size"]), "missing results"),
        (RUNS, lambda run: methods(run)[0].pop("where"), "certificate.md does not say"),
        (RUNS, lambda run: methods(run)[1].pop("requires"), "future .* did not run"),
        (RUNS, lambda run: run["backends"]["vendor"].update(facts={"vendor.gen": 3}), "future .* did not run"),
        (RUNS, lambda run: run["backends"]["vendor"].update(hardware="Another"), "certificate.md does not say"),
        (RUNS[:1], lambda run: run["backends"].clear(), "record of the backend"),
        (RUNS, lambda run: methods(run)[0].update(where="__import__('os')"), "record of the backend"),
    ],
)
def test_an_edit_is_refused_though_the_digests_were_recomputed(issuer, files, names, change, reason):
    edit(files, names, change)
    with pytest.raises(Refused, match=reason):
        issuer.verify(files)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("fresh-2.json", None, "2 fresh seeds"),
        ("results.json", None, "lacks results.json"),
        ("edition.json", None, "lacks edition.json"),
        ("certificate.md", b"# Certified for everything", "certificate.md does not say"),
        ("../run.py", b"", r"holds \.\./run.py"),
        ("results.json", b'{"format": 1, "cases": [', "results.json: damaged"),
        ("results.json", gzip.compress(b"{}", mtime=0), "not plain JSON"),
        ("edition.json", b"[]", "edition.json cannot be read"),
    ],
)
def test_a_missing_replaced_or_added_file_is_refused(issuer, files, name, content, reason):
    files[name] = content
    with pytest.raises(Refused, match=reason):
        issuer.verify({name: content for name, content in files.items() if content is not None})


def rezipped(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (members | change).items():
            archive.writestr(name, content)
    return path


def test_an_edited_truncated_or_oversized_file_is_refused_by_name(issuer, files, monkeypatch):
    def refusal(path):
        status, output = cli("verify", path)
        assert status == 1 and str(path) in output
        return output

    assert "results.json was edited" in refusal(rezipped(issuer.packed(files), {"results.json": b"{}"}))
    assert "does not list" in refusal(rezipped(issuer.packed(files), {"more": b""}))
    assert "oversized" in refusal(rezipped(issuer.packed(files), dict.fromkeys(map(str, range(20)), b"")))
    monkeypatch.setattr(bundle, "MOST_UNPACKED_BYTES", 1 << 20)
    assert "oversized" in refusal(rezipped(issuer.packed(files), {"results.json": bytes(1 << 21)}))
    path = issuer.packed(files)
    path.write_bytes(path.read_bytes()[:-40])
    assert "truncated" in refusal(path)
    path.write_bytes(bytes(bundle.MOST_BYTES + 1))
    assert "oversized" in refusal(path)


def test_a_damaged_byte_is_refused_or_changes_no_file(issuer, files):
    path, rng, refused = issuer.packed(files), random.Random(0), 0
    whole = path.read_bytes()
    for position in [*rng.sample(range(len(whole)), 200), *range(len(whole) - 400, len(whole))]:
        path.write_bytes(whole[:position] + bytes([whole[position] ^ rng.randrange(1, 256)]) + whole[position + 1 :])
        try:
            assert read_bundle(path).files == files
        except Refused:
            refused += 1
    assert refused > 200


def test_it_still_verifies_after_the_suites_have_grown(issuer, files, tmp_path):
    index = tmp_path / "suites.yaml"
    index.write_text(issuer.index.read_text().replace("Small FP8", "Renamed"))
    grown = build_edition([*issuer.cases.values(), make_case("fp8_quant", m=2, k=96)], index)
    assert seal(grown, index).number == 2
    assert issuer.verify(files, index).edition.number == 1


def test_a_bundle_of_the_first_format_still_verifies(issuer, tmp_path):
    """Its certificate is compared byte for byte, so this fails if the wording changes without a new format."""
    files = {path.name: path.read_bytes() for path in (Path(__file__).parent / "format1").iterdir()}
    (tmp_path / "suites.yaml").write_text(f'sealed: {{1: "{bundle.sha256(files["edition.json"])}"}}')
    assert [record.method.name for record in issuer.verify(files, tmp_path / "suites.yaml").certified] == ["quantize"]


def test_signatures(issuer, files):
    key, other = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
    signer = signing.fingerprint(key.public_key())
    assert verify_bundle(read_bundle(issuer.packed(files, key)), issuer.index, signer).certified
    for signed_with, reason in ((other, "another key"), (None, "not signed")):
        with pytest.raises(Refused, match=reason):
            verify_bundle(read_bundle(issuer.packed(files, signed_with)), issuer.index, signer)
    signature = zipfile.ZipFile(issuer.packed(files, key)).read("signature.json")
    with pytest.raises(Refused, match="edited after it was signed"):
        read_bundle(rezipped(issuer.packed(files | {"certificate.md": b""}), {"signature.json": signature}))


def test_keys_are_read_from_pem_files(tmp_path, monkeypatch):
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    private, public = tmp_path / "key.pem", tmp_path / "key.pub"
    locked = serialization.BestAvailableEncryption(b"secret")
    private.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, locked))
    public.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    with pytest.raises(InputError, match=signing.PASSWORD_VARIABLE):
        signing.read_private_key(private)
    with pytest.raises(InputError, match="public key"):
        signing.read_public_key(private)
    monkeypatch.setenv(signing.PASSWORD_VARIABLE, "secret")
    assert signing.read_private_key(private).public_key() == signing.read_public_key(public)
