"""Engines that load a checkpoint in their own way. `conformance selfcheck` tries all of them on `load_checkpoint`."""

import pytest

ENGINE = "conformance.selfcheck.catalogue:load_checkpoint_"
SPLIT = {"path": "tiny:llama-fp8-k-v-scales", "kv_cache_dtype": "fp8"}


@pytest.mark.parametrize("op", ["load_checkpoint", "generate"])
@pytest.mark.parametrize("name", ["requantizing", "fnuz", "weight_only"])
def test_legal_loaders_pass(judge, op, name):
    pytest.importorskip("transformers")
    result = judge(ENGINE + name, op, **SPLIT)
    assert result.passed, result.message


@pytest.mark.parametrize(
    ("name", "case", "cause"),
    [
        ("k_scale_unknown", SPLIT, "the KV scales are dropped"),
        ("one_scale_for_qkv", {"path": "tiny:llama-fp8"}, "one shard's scale is used for another"),
        ("k_and_v_out_of_order", {"path": "tiny:llama-fp8"}, "fused shards are out of order"),
        ("ignores_by_prefix", {"path": "tiny:phi3-fp8"}, "left unquantized"),
        ("awq_nibble_order", {"path": "tiny:moe-awq"}, "weights are wrong"),
    ],
)
def test_a_faulty_loader_fails_to_load_and_to_generate(judge, name, case, cause):
    assert cause in judge(ENGINE + name, "load_checkpoint", **case).message
    pytest.importorskip("transformers")
    assert not judge(ENGINE + name, "generate", **case).passed


def test_a_case_can_assert_on_what_is_reported(judge):
    def expecting(facts):
        return judge(ENGINE + "plain", "load_checkpoint", **SPLIT, expect=facts)

    assert expecting({"*.self_attn": {"k_scale": {"above": 0, "below": 1}}, "*_proj": {"dtype": "float8_*"}}).passed
    assert "got 'float8_e4m3fn', expected int8" in expecting({"*.q_proj": {"dtype": "int8"}}).message
    assert "nothing is named *.fc1" in expecting({"*.fc1": {"dtype": "int8"}}).message


def test_two_exports_must_load_to_equal_tensors(judge, copied):
    def load(other):
        return judge(ENGINE + "plain", "load_checkpoint", "tiny:llama-fp8", same_as=str(other))

    assert load(copied("llama-fp8")).passed
    assert "load to different tensors" in load("tiny:llama-fp8-skip-qkv").message
