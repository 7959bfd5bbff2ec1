"""transformers as an engine. It shares no loading code with the reference, so it also checks the reader."""

import pytest

from conformance.cases.suites import make_case
from conformance.cases.tasks import tasks_of
from conformance.engine.runner import Runner

pytest.importorskip("transformers")


def test_its_gguf_loader_agrees_with_the_reference_run(judge):
    result = judge("transformers", "generate", "tiny:llama-gguf")
    assert result.passed, result.message
    assert result.verdict.details["greedy_tokens"] == {"equal": 36, "of": 36}


def test_its_stacked_experts_are_reported_by_the_checkpoints_names(judge):
    result = judge("transformers", "load_checkpoint", "tiny:moe", expect={"*.experts.3.up_proj": {"dtype": "float16"}})
    assert result.passed, result.message


def test_a_method_that_it_does_not_claim_is_unsupported(pool):
    (task,) = tasks_of(make_case("load_checkpoint", "layers", path="tiny:moe-awq"), pool.inspect(["transformers"]))
    result = Runner(pool).run(task)
    assert (result.status, result.message) == ("unsupported", "quant_method awq is not claimed")
