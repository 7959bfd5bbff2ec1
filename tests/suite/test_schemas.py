import json

import jsonschema
import pytest
import yaml

from conformance.cases.shipped import data_root, shipped_files
from conformance.schemas import SCHEMAS


def errors(kind, text):
    return list(jsonschema.Draft202012Validator(SCHEMAS[kind]()).iter_errors(yaml.safe_load(text)))


@pytest.mark.parametrize("kind", SCHEMAS)
def test_the_published_schema_is_current(kind):
    published = json.loads((data_root() / "schemas" / f"{kind}.json").read_text(encoding="utf-8"))
    assert published == SCHEMAS[kind](), f"run: conformance schema {kind} > schemas/{kind}.json"
    jsonschema.Draft202012Validator.check_schema(published)


def test_the_shipped_files_are_valid():
    lists = (data_root() / "known_failures").glob("*.yaml")
    for kind, files in (("suite", shipped_files()), ("known-failures", lists)):
        for file in files:
            assert [error.message for error in errors(kind, file.read_bytes())] == [], file


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("suite", "suite: s\ncases: [{op: fp8_qaunt}]"),
        ("suite", "suite: s\ncases: [{op: fp8_quant, grid: {qtype: Q4_K}}]"),
        ("suite", "suite: s\ncases: [{op: fp8_quant, inputs: [nromal]}]"),
        ("known-failures", "known_failures: [{cases: a}]"),
        (
            "results",
            '{"format": 1, "complete": true, "cases": [{"id": "a", "backend": "b", "op": "c", "status": "ok"}]}',
        ),
    ],
)
def test_a_mistake_is_invalid(kind, text):
    assert errors(kind, text)
