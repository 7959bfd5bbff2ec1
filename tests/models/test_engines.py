"""transformers as an engine. It shares no loading code with the reference, so it also checks the reader."""

import pytest

pytest.importorskip("transformers")


def test_its_gguf_loader_agrees_with_the_reference_run(judge):
    result = judge("transformers", "generate", "tiny:llama-gguf")
    assert result.passed, result.message
    assert result.verdict.details["greedy_tokens"] == {"equal": 36, "of": 36}


def test_its_stacked_experts_are_reported_by_the_checkpoints_names(judge):
    result = judge("transformers", "load_checkpoint", "tiny:moe", expect={"*.experts.3.up_proj": {"dtype": "float16"}})
    assert result.passed, result.message
