"""`check-model --shapes-only`. The configs have the figures that the models' makers published."""

import json
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest

from conformance.engine import Runner
from conformance.errors import InputError
from conformance.executors.pool import Pool
from conformance.files import hub
from conformance.models.serving import Options, check_shapes, read_model
from conformance.models.verdicts import exit_status

BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}


def config(model_type, hidden, layers, heads, kv_heads, mlp, **more):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "intermediate_size": mlp, "vocab_size": 128256}
    rest = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "torch_dtype": "bfloat16", "rope_theta": 1e4}
    return (
        {"model_type": model_type, "num_attention_heads": heads, "num_key_value_heads": kv_heads} | sizes | rest | more
    )


def compressed(*ignore, targets=("Linear",)):
    sides = {
        "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
        "input_activations": {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True},
    }
    groups = {"group_0": {"targets": list(targets), **sides}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}}


LLAMA_70B = config("llama", 8192, 80, 64, 8, 28672)
QWEN3_30B = config("qwen3_moe", 2048, 48, 32, 4, 6144, head_dim=128, num_experts=128, num_experts_per_tok=8)
QWEN3_30B |= {"moe_intermediate_size": 768, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
MIXTRAL = config("mixtral", 4096, 32, 32, 8, 14336, num_local_experts=8, num_experts_per_tok=2, sliding_window=None)
DEEPSEEK_V3 = config("deepseek_v3", 7168, 61, 128, 128, 18432, quantization_config=BLOCKS) | {
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3, "moe_layer_freq": 1, "n_group": 8, "topk_group": 4, "topk_method": "noaux_tc",
    "scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1,
    "ep_size": 1, "attention_bias": False, "vocab_size": 129280,
}  # fmt: skip
DEEPSEEK_V4 = config("deepseek_v4", 4096, 43, 64, 1, None, quantization_config=BLOCKS | {"scale_fmt": "ue8m0"}) | {
    "head_dim": 512, "q_lora_rank": 1024, "qk_rope_head_dim": 64, "o_groups": 8, "o_lora_rank": 1024, "hc_mult": 4,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
    "scoring_func": "sqrtsoftplus", "num_hash_layers": 3, "swiglu_limit": 10.0, "expert_dtype": "fp4",
    "compress_ratios": [0, 0, 4, 128], "sliding_window": 128, "index_n_heads": 64, "index_head_dim": 128,
    "index_topk": 512,
}  # fmt: skip
GPT_OSS = config("gpt_oss", 2880, 36, 64, 8, 2880, quantization_config={"quant_method": "mxfp4"}) | {
    "head_dim": 64, "num_local_experts": 128, "num_experts_per_tok": 4, "experts_per_token": 4, "swiglu_limit": 7.0,
    "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 18, "attention_bias": True,
}  # fmt: skip
MAVERICK = config("llama4_text", 5120, 48, 40, 8, 8192, head_dim=128, intermediate_size_mlp=16384) | {
    "num_local_experts": 128, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2, "attention_chunk_size": 8192,
}  # fmt: skip
SMALL = config("llama", 64, 2, 2, 1, 32) | compressed("lm_head")

BACKENDS = """
from conformance import Backend, implements
from conformance.backends.torch import Torch

def product(a, b, a_scale, b_scale):
    return (a.float() * a_scale) @ (b.float() * b_scale).T

class Right(Backend):
    @implements("fp8_quant", granularity=["token"])
    def quantize(self, x, format, granularity):
        return Torch().fp8_quant(x, format, granularity, None, None, None, None)

    @implements("scaled_mm", granularity=["token"])
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        return product(a, b, a_scale, b_scale).to(out_dtype)

class WrongWhenLarge(Right):
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        output = product(a, b, a_scale, b_scale).to(out_dtype)
        output[4096:, 48:] = 0
        return output

class FewTokens(Right):
    @implements("scaled_mm", format=["e4m3fnuz"], granularity=["token"], where="m <= 512")
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        return product(a, b, a_scale, b_scale).to(out_dtype)

class NeedsHopper(Right):
    @implements("scaled_mm", requires="sm>=900")
    def multiply(self, a, b, a_scale, b_scale, out_dtype):
        raise AssertionError("this is gated")

class WeightOnlyHere(NeedsHopper):
    @implements("fp8_weight_matmul", granularity=["channel"], dtype=["float16"])
    def widened(self, x, weight, scale):
        return product(x, weight, 1, scale).to(x.dtype)
"""


@pytest.fixture
def read(tmp_path):
    def model_of(settings, shards=1, **options):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return read_model(str(tmp_path), Options(shards, **options))

    return model_of


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    file = tmp_path_factory.mktemp("backends") / "serving_backends.py"
    file.write_text(BACKENDS)
    return file


@pytest.fixture(scope="module")
def check(backends):
    """The answer and the text, for a model's step `gate_up`."""

    def run(model, name, timeout=3600):
        lines, model = [], replace(model, steps=[step for step in model.steps if step.name == "gate_up"])
        runner = Runner(pool, case_timeout=timeout)
        runner.advises, runner.in_depth = False, 0
        answers = check_shapes(model, pool.inspect([f"{backends}:{name}"]), runner, lines.append)
        return answers[name], "\n".join(lines)

    with Pool() as pool:
        yield run


def usual(model, op):
    """By step, the parameters of the op in its usual way. Each must make a case."""
    found = {}
    for step in model.steps:
        for call in (call for ways in step.ways.values() for call in ways[0] if call.op == op):
            found[step.name] = next(call.cases(model.dtype)).values
    return found


def sizes(model, op="scaled_mm"):
    return {name: (values["n"], values["k"]) for name, values in usual(model, op).items()}


def holds(values, **wanted):
    return {name: values[name] for name in wanted} == wanted


@pytest.mark.parametrize(("shards", "qkv"), [(1, 10240), (8, 1280), (16, 768)])
def test_layers_are_fused_and_sharded_and_kv_heads_replicated(read, shards, qkv):
    model = read(LLAMA_70B, shards, quantization="fp8")
    mlp = 28672 // shards
    assert sizes(model) == {
        "qkv": (qkv, 8192),
        "o": (8192, 8192 // shards),
        "gate_up": (2 * mlp, 8192),
        "down": (8192, mlp),
    }
    assert not model.uncovered


def test_deepseek_v3(read):
    model = read(DEEPSEEK_V3, 8, kv_cache_dtype="fp8")
    assert sizes(model) == {
        "qkv_a": (2112, 7168), "q_b": (3072, 1536), "kv_b": (4096, 512), "o": (7168, 2048), "gate_up": (4608, 7168),
        "down": (7168, 2304), "shared gate_up": (512, 7168), "shared down": (7168, 256),
    }  # fmt: skip
    assert holds(usual(model, "moe")["experts"], n=256, k=7168, experts=256, granularity="block", a_format="e4m3fn")
    assert holds(usual(model, "moe_topk")["router"], scoring="sigmoid", bias=True, groups=8, routed_scale=2.5)
    assert (
        usual(model, "mla_decode")["MLA decode"]["heads"] == usual(model, "mla_prefill")["MLA prefill"]["heads"] == 16
    )
    assert not model.uncovered


def test_gpt_oss(read):
    model = read(GPT_OSS, 8, kv_cache_dtype="fp8")
    assert holds(usual(model, "moe")["experts"], format="mxfp4", activation="swiglu_oai", limit=7, bias=True, n=384)
    calls = [step.ways[1][0][0].values for step in model.steps if step.name == "attention"]
    assert [(each["window"], each["sinks"], each["group"]) for each in calls] == [(128, True, 8), (None, True, 8)]
    assert not model.uncovered


def test_llama_4_under_its_own_names_and_with_its_vision_tower(read):
    whole = {"model_type": "llama4", "text_config": MAVERICK, "vision_config": {"hidden_size": 1408}}
    ignored = [f"language_model.model.layers.{index}.feed_forward.shared_expert" for index in range(48)]
    model = read(whole | compressed("re:.*lm_head", "re:.*self_attn", "re:vision_model.*", *ignored), 8)
    assert sizes(model) == {"gate_up": (4096, 5120), "down": (5120, 2048)}
    assert holds(usual(model, "moe")["experts"], n=1024, topk=1, weight_on_input=True)
    assert not model.uncovered
    assert "vision_config" in read(whole | compressed("re:.*lm_head")).uncovered[0]


def test_integer_weights_have_each_way_that_engines_take(read):
    model = read(MIXTRAL | {"quantization_config": AWQ}, 2)
    ways = {step.name: [way[0].op for way in step.ways[16]] for step in model.steps}
    assert ways["qkv"] == ["awq_matmul", "weight_matmul"]
    assert ways["experts"] == ["awq_moe", "moe", "awq_expert_matmul"]
    assert "lm_head" not in ways and "gate_up" not in ways


def test_only_layers_of_one_scheme_are_fused_and_a_quantized_head_is_run(read):
    found = sizes(read(LLAMA_70B | compressed("model.layers.7.self_attn.k_proj"), 2))
    assert (found["qkv"], found["q_proj+v_proj"], found["lm_head"]) == ((5120, 8192), (4608, 8192), (64128, 8192))


def test_an_ignore_list_may_say_what_it_does_not_take_in(read):
    assert list(sizes(read(LLAMA_70B | compressed("re:(?!.*mlp)")))) == ["gate_up", "down"]


def test_gelu_has_a_gate_in_gemma_and_none_in_phi_2(read):
    gemma = read(config("gemma2", 3584, 42, 16, 8, 14336, hidden_act="gelu_pytorch_tanh"), quantization="int8")
    phi = read(config("phi", 2560, 32, 32, 32, 10240, hidden_act="gelu_new", rms_norm_eps=None), quantization="int8")
    assert (sizes(gemma)["qkv"], sizes(gemma)["gate_up"]) == ((8192, 3584), (28672, 3584))
    assert usual(gemma, "act_quant")["down"]["activation"] == "gelu_tanh"
    assert sizes(phi)["up"] == (10240, 2560)


@pytest.mark.parametrize(
    ("settings", "shards", "named"),
    [
        (QWEN3_30B | {"quantization_config": BLOCKS}, 4, "a shard of 192 would cut a block of 128"),
        (QWEN3_30B | {"scoring_func": "tanh"}, 1, "'tanh'"),
        (QWEN3_30B | {"layer_types": ["linear_attention", "full_attention"] * 24}, 1, "'linear_attention'"),
        (LLAMA_70B | {"mamba_d_state": 16}, 1, "mamba_d_state"),
        (LLAMA_70B | {"widening_factor": 3}, 1, "widening_factor"),
        (LLAMA_70B | {"hidden_act": "snake"}, 1, "'snake'"),
        (LLAMA_70B | compressed(targets=["re:.*attn.wqkv"]), 1, "re:.*attn.wqkv"),
        (LLAMA_70B | {"quantization_config": BLOCKS | {"weight_block_size": [32, 32]}}, 1, "block32"),
        (LLAMA_70B | {"quantization_config": BLOCKS | {"shuffled": True}}, 1, "'shuffled'"),
        (DEEPSEEK_V3 | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}, 8, "indexer"),
        (GPT_OSS | {"hidden_size": 2888}, 1, "k = 2888 is no multiple of mxfp4's block"),
        (DEEPSEEK_V4, 8, "compress_ratios"),
    ],
)
def test_what_has_no_op_or_is_not_understood_is_named(read, settings, shards, named):
    assert named in "\n".join(read(settings, shards).uncovered)


def test_deepseek_v4_has_its_products_and_experts_run(read):
    model = read(DEEPSEEK_V4, 4)
    assert holds(usual(model, "moe")["experts"], format="mxfp4", activation="silu", limit=10, n=512)
    assert holds(sizes(model), qkv_a=(1536, 4096), q_b=(8192, 1024), o_a=(1024, 4096), o=(4096, 2048))
    assert not any("unknown" in part for part in model.uncovered)


@pytest.mark.parametrize(
    ("settings", "shards", "said"),
    [
        (LLAMA_70B, 3, "3 does not divide num_attention_heads"),
        (MAVERICK, 5, "5 does not divide num_key_value_heads"),
        (LLAMA_70B | {"intermediate_size": 28676}, 8, "8 does not divide intermediate_size"),
        (LLAMA_70B | {"hidden_size": "8192"}, 1, "hidden_size as a whole number"),
        (LLAMA_70B | {"num_hidden_layers": 10**9}, 1, "num_hidden_layers as a whole number"),
        (QWEN3_30B | {"num_experts_per_tok": None}, 1, "without num_experts_per_tok"),
    ],
)
def test_what_cannot_be_read_or_sharded_is_refused(read, settings, shards, said):
    with pytest.raises(InputError, match=said):
        read(settings, shards)


def test_only_json_files_are_fetched_from_the_hub(tmp_path, monkeypatch):
    served = {"config.json": LLAMA_70B, "hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
    asked = []

    def download(repo, file, revision):
        asked.append(file)
        if file not in served:
            raise hub.Absent
        (tmp_path / file).write_text(json.dumps(served[file]))
        return tmp_path / file

    monkeypatch.setattr(hub, "download", download)
    assert sizes(read_model("acme/model", Options()), "nvfp4_matmul")["qkv"] == (10240, 8192)
    assert all(file.endswith(".json") for file in asked)


def test_a_gguf_file_has_its_shapes_in_its_header(tmp_path):
    writer, kind = gguf.GGUFWriter(tmp_path / "model.gguf", "qwen3moe"), gguf.GGMLQuantizationType.Q8_0
    writer.add_expert_count(4)
    writer.add_expert_used_count(2)
    for name, shape in {"token_embd": (96, 64), "blk.0.attn_q": (32, 64), "blk.0.ffn_down_exps": (4, 64, 32)}.items():
        writer.add_tensor(f"{name}.weight", gguf.quantize(np.ones(shape, np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    model = read_model(str(tmp_path / "model.gguf"), Options())
    assert sizes(model, "gguf_matvec") == {"attn_q": (32, 64), "output": (96, 64)}
    assert holds(usual(model, "gguf_expert_matmul")["ffn_down_exps"], n=64, k=32, experts=4, topk=2, per_choice=True)
    assert list(usual(model, "gguf_dequant")) == ["token_embd"]


def test_a_right_backend_serves_without_the_fused_kernels_but_not_what_is_uncovered(read, check):
    answer, text = check(read(SMALL), "Right")
    assert answer == "yes"
    assert "not claimed, not needed" in text
    answer, text = check(read(SMALL | {"widening_factor": 3}), "Right")
    assert answer == "unchecked"
    assert "widening_factor" in text


def test_a_missing_claim_is_named_with_its_tokens(read, check):
    answer, text = check(read(SMALL), "FewTokens")
    assert answer == "unserved"
    rows = re.findall(r"scaled_mm +n64 k64 +([\d ]+?) +(passed|not claimed)", text)
    assert rows == [("1 16 67 512", "passed"), ("4099", "not claimed")]
    assert "[1] claimed only where m <= 512" in text


def test_a_gated_call_is_no_pass_and_no_fault(read, check):
    assert check(read(SMALL), "NeedsHopper")[0] == "unchecked"
    answer, text = check(read(SMALL), "Right", timeout=0.0001)
    assert answer == "unchecked"
    assert "passed" not in text and "a greater --timeout admits more" in text


def test_the_weight_only_path_stands_in_unless_the_route_forbids_it(read, check):
    answer, text = check(read(SMALL), "WeightOnlyHere")
    assert answer == "yes"
    assert "in place of fp8_quant and scaled_mm" in text
    assert check(read(SMALL, route="native"), "WeightOnlyHere")[0] == "unchecked"


def test_a_kernel_that_is_wrong_only_at_a_large_shape_is_caught(read, check):
    answer, text = check(read(SMALL), "WrongWhenLarge")
    assert answer == "wrong"
    assert re.findall(r"k64 +([\d ]+?) +WRONG", text) == ["4099"]
    assert "conformance replay scaled_mm-e4m3fn-token-to_bfloat16-m4099-n64-k64-sampled-exact --backend" in text


def test_the_command_needs_only_the_config(project, backends):
    project.write("model/config.json", json.dumps(MIXTRAL | {"quantization_config": AWQ}))
    flags = ["--shapes-only", "--tensor-parallel=2", f"--backend={backends}:Right"]
    finished = project.cli("check-model", "model/config.json", *flags)
    assert finished.returncode == 1
    assert "n3072 k4096" in finished.output
    assert "no, Right cannot serve all of it: qkv, o, experts" in finished.output


@pytest.mark.parametrize(
    ("answers", "named", "unnamed"),
    [("yes", 0, 0), ("unchecked", 2, 2), ("yes unserved", 1, 0), ("unchecked unserved", 1, 2), ("yes wrong", 1, 1)],
)
def test_the_exit_status(answers, named, unnamed):
    by_backend = dict(zip("ab", answers.split(), strict=False))
    assert (exit_status(by_backend, named=True), exit_status(by_backend, named=False)) == (named, unnamed)
