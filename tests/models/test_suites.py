import pytest

from conformance.cases.shipped import data_root
from conformance.cases.suites import load_suite, make_case
from conformance.errors import InputError
from conformance.models.tiny import PREFIX
from conformance.models.tiny.exported import EXPORTS
from conformance.models.tiny.written import WRITERS

CASES = [case for file in (data_root() / "suites").glob("models*.yaml") for case in load_suite(file)]


def test_every_tiny_checkpoint_is_used_and_none_in_quick():
    paths = {case.values["path"] for case in CASES}
    assert {path.removeprefix(PREFIX) for path in paths if path.startswith(PREFIX)} == {*WRITERS, *EXPORTS}
    assert not any(case.in_profile("quick") for case in CASES)


def test_cases_say_what_they_need():
    for case in CASES:
        path = case.values["path"]
        needed = "amd-quark" if "tiny:quark" in path else "" if path.startswith(PREFIX) else f'hub("{path}")'
        assert needed in (case.requires or ""), case.id


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({}, "needs a path"),
        ({"path": "x", "quantization": "mxfp5"}, "did you mean 'mxfp4'"),
        ({"path": "x", "expected": 11.3}, "expected and tolerance go together"),
        ({"path": "x", "model_args": "eager"}, "name=value"),
    ],
)
def test_mistakes_in_a_case_are_named(values, said):
    with pytest.raises(InputError, match=said):
        make_case("lm_eval", "score", **values)


def test_model_args_are_the_same_in_either_spelling():
    spellings = ("batch_size=64,add_bos_token=True", {"add_bos_token": True, "batch_size": 64})
    assert len({make_case("lm_eval", "score", path="x", model_args=given).id for given in spellings}) == 1
