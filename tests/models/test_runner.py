"""Models run through backends that have kernels alone."""

import pytest

from conformance.cases.claims import Declined

pytest.importorskip("transformers")


def test_every_quantized_layer_calls_its_kernels_at_every_step(judge):
    result = judge("Fp8", "generate", "tiny:llama-fp8")
    assert result.passed, result.message
    assert result.verdict.details["kernel_calls"] == {"fp8_quant": 14 * 36, "scaled_mm": 14 * 36}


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


def test_lm_eval_holds_a_score_to_the_reference_and_to_an_expected_value(judge):
    pytest.importorskip("lm_eval")
    right = judge("Fp8", "lm_eval", "tiny:llama-fp8")
    assert right.passed, right.message
    score = right.verdict.details["scores"]["perplexity"]
    assert score["legal"][0] < score["value"] < score["legal"][1]
    assert judge("DropsTail", "lm_eval", "tiny:llama-fp8").verdict.measure.check in ("score", "documents")
    stated = {"expected": score["value"] * 2, "tolerance": score["value"] / 2, "expected_only": True}
    assert judge("Fp8", "lm_eval", "tiny:llama-fp8", **stated).verdict.measure.check == "expected"
