"""Models run through backends that have kernels alone."""

import numpy as np
import pytest

from conformance.cases.claims import Declined
from conformance.models.evaluation import Scores
from conformance.models.limits import check_prefixes

pytest.importorskip("transformers")


def test_every_quantized_layer_calls_its_kernels_at_every_step(judge):
    result = judge("Fp8", "generate", "tiny:llama-fp8")
    assert result.passed, result.message
    assert result.verdict.details["kernel_calls"] == {"fp8_quant": 14 * 36, "scaled_mm": 14 * 36}
    layers = result.verdict.details["layers"]
    assert (layers["checked"], layers["unchecked"], result.verdict.details["not_observed"]) == (14, 0, [])


@pytest.mark.parametrize(
    ("backend", "values", "kernel"),
    [
        ("Fnuz", {"path": "tiny:llama-fp8"}, "fp8_to_fnuz"),
        ("WeightOnlyNumpy", {"path": "tiny:llama-fp8"}, "fp8_weight_matmul"),
        ("BfloatMx", {"path": "tiny:moe", "quantization": "mxfp4"}, "mx_quant"),
        ("torch", {"path": "tiny:llama-gguf"}, "gguf_matvec"),
        ("torch", {"path": "tiny:moe-awq"}, "awq_moe"),
        ("torch", {"path": "tiny:llama", "quantization": "mxfp4", "route": "emulated"}, "mx_qdq"),
        ("torch", {"path": "tiny:llama-fp8-kv-scale", "kv_cache_dtype": "fp8"}, "kv_cache_quant"),
    ],
)
def test_legal_kernels_load_and_generate(judge, backend, values, kernel):
    loaded, generated = (judge(backend, op, **values) for op in ("load_checkpoint", "generate"))
    assert loaded.passed, loaded.message
    assert generated.passed, generated.message
    assert generated.verdict.details["kernel_calls"][kernel] > 0


@pytest.mark.parametrize(
    ("backend", "values", "status", "reason"),
    [
        ("QuantizerOnly", {"path": "tiny:llama-fp8"}, "unsupported", "scaled_mm"),
        ("Fp8", {"path": "tiny:llama-compressed-int4"}, "unsupported", "awq_matmul is not implemented"),
        ("Fp8", {"path": "tiny:llama-fp8-block"}, "unsupported", "granularity block is not claimed"),
        ("Fp8", {"path": "tiny:llama-fp8", "kv_cache_dtype": "fp8"}, "unsupported", "kv_cache_quant"),
        ("Fp8", {"path": "tiny:llama"}, "unsupported", "nothing in this model is quantized"),
        ("Fp8", {"path": "tiny:llama-fp8", "tensor_parallel_size": 2}, "unsupported", "one device"),
        ("WeightOnlyNumpy", {"path": "tiny:llama-fp8", "route": "native"}, "unsupported", "scaled_mm"),
        ("NeedsHopper", {"path": "tiny:llama-fp8"}, "gated", "sm>=900"),
    ],
)
def test_what_cannot_be_served_is_declined_with_the_reason(judge, backend, values, status, reason):
    with pytest.raises(Declined) as declined:
        judge(backend, "generate", **values)
    assert declined.value.status == status
    assert reason in declined.value.reason


@pytest.mark.parametrize(
    ("backend", "check"), [("DropsTail", "logits"), ("SlightlyLarge", "scaled_mm"), ("Transposes", "contract")]
)
def test_a_faulty_kernel_fails_and_is_named(judge, backend, check):
    result = judge(backend, "generate", "tiny:llama-fp8")
    assert not result.passed
    assert result.verdict.measure.check.startswith(check)
    assert "scaled_mm" in result.message


DOWN = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("backend", "values", "layer", "said"),
    [
        ("LastLayerLarge", {"path": "tiny:llama-fp8"}, DOWN, "is 1.02"),
        ("LastLayerLarge", {"path": "tiny:llama", "quantization": "int8"}, DOWN, "is 1.02"),
        ("LastLayerLarge", {"path": "tiny:llama-compressed-int4"}, DOWN, "is 1.02"),
        ("LastGgufLayerSmall", {"path": "tiny:llama-gguf"}, "blk.1.", "is 0.98"),
        ("LateExpertLarge", {"path": "tiny:moe", "quantization": "mxfp4"}, "model.layers.1.mlp.", "is 1.02"),
        ("LastStackLarge", {"path": "tiny:moe-awq"}, "model.layers.1.mlp.experts.3", "is 1.02"),
        ("LargeWhenDecoding", {"path": "tiny:llama-fp8"}, DOWN, "on single tokens"),
        ("SomeChannelsOff", {"path": "tiny:llama-fp8"}, DOWN, "in channels"),
        (
            "LastCacheLarge",
            {"path": "tiny:llama-fp8-k-v-scales", "kv_cache_dtype": "fp8"},
            "model.layers.1.self_attn, cached values",
            "is 1.02",
        ),
    ],
)
def test_two_percent_in_one_layer_fails_and_names_it(judge, backend, values, layer, said):
    result = judge(backend, "generate", max_new_tokens=1, **values)
    (wrong,) = result.verdict.details["layers"]["wrong"]
    assert wrong.startswith(layer)
    assert not result.passed
    assert f"{wrong}: its output" in result.message
    assert said in result.message.replace("is 1.019", "is 1.02").replace("is 0.979", "is 0.98")


@pytest.mark.parametrize("backend", ["BfloatStages", "ShortPrompts"])
def test_unusual_kernels_have_all_their_layers_checked(judge, backend):
    result = judge(backend, "generate", "tiny:llama", quantization="fp8", max_new_tokens=1)
    assert result.passed, result.message
    assert result.verdict.details["layers"]["checked"] == 14
    assert result.verdict.details["layers"]["gain_limit"] < 0.02


def test_lm_eval_holds_a_score_to_the_reference_and_to_an_expected_value(judge):
    pytest.importorskip("lm_eval")
    right = judge("Fp8", "lm_eval", "tiny:llama-fp8")
    assert right.passed, right.message
    score = right.verdict.details["scores"]["perplexity"]
    assert score["legal"][0] < score["value"] < score["legal"][1]
    assert right.verdict.details["not_observed"] == []
    wrong = judge("DropsTail", "lm_eval", "tiny:llama-fp8").verdict
    assert wrong.measure.check in ("score", "documents")
    assert len(wrong.details["layers"]["wrong"]) == 14
    stated = {"expected": score["value"] * 2, "tolerance": score["value"] / 2, "expected_only": True}
    alone = judge("Fp8", "lm_eval", "tiny:llama-fp8", **stated).verdict
    assert (alone.measure.check, alone.details["not_observed"]) == ("expected", ["logits", "layers"])


def test_errors_of_single_tokens_show_though_they_cancel_in_a_score():
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((100, 64))

    def run(error):
        return Scores({}, dict(enumerate(logits + np.reshape(error, (-1, 1)) * rng.standard_normal(logits.shape))))

    def passes(error):
        measures = list(check_prefixes(run(error), [run(0), run(0.1), run(0.1)], routed=False))
        return [measure.passed for measure in measures]

    assert passes(0.1) == [True, True]
    assert passes(0.3) == [False, False]
    assert passes([0.1] * 80 + [0.3] * 20) == [True, False]
