"""transformers as an engine. It shares no loading code with the reference, so it also checks the reader."""

import pytest

from conformance.backends.transformers import Transformers
from conformance.cases.suites import make_case
from conformance.cases.tasks import tasks_of
from conformance.engine.runner import Runner

pytest.importorskip("transformers")


class OneLayerLarge(Transformers):
    def _model(self, path):
        model = super()._model(path)
        model.model.layers[1].self_attn.o_proj.weight.data *= 1.02
        return model


def test_its_gguf_loader_agrees_with_the_reference_run(judge):
    result = judge("transformers", "generate", "tiny:llama-gguf")
    assert result.passed, result.message
    assert result.verdict.details["greedy_tokens"] == {"equal": 36, "of": 36}
    assert result.verdict.details["not_observed"] == ["layers"]


def test_an_engine_that_gives_its_layers_has_them_checked(judge):
    right, wrong = (
        judge(backend, "generate", "tiny:llama-fp8-block", max_new_tokens=1)
        for backend in ("transformers", f"{__file__}:OneLayerLarge")
    )
    assert right.passed, right.message
    assert (right.verdict.details["layers"]["checked"], right.verdict.details["not_observed"]) == (14, [])
    assert wrong.verdict.measure.check == "layer gain"
    assert wrong.verdict.details["layers"]["wrong"] == ["model.layers.1.self_attn.o_proj"]


def test_its_stacked_experts_are_reported_by_the_checkpoints_names(judge):
    result = judge("transformers", "load_checkpoint", "tiny:moe", expect={"*.experts.3.up_proj": {"dtype": "float16"}})
    assert result.passed, result.message


def test_a_method_that_it_does_not_claim_is_unsupported(pool):
    (task,) = tasks_of(make_case("load_checkpoint", "layers", path="tiny:moe-awq"), pool.inspect(["transformers"]))
    result = Runner(pool).run(task)
    assert (result.status, result.message) == ("unsupported", "quant_method awq is not claimed")
