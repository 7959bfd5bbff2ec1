"""The writers that are too slow for CI, and pin other versions of its libraries. `make writers` runs these."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch

FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype="auto")


def group(targets, **sides):
    return {"config_groups": {"group": {"targets": [targets], **sides}}}


@pytest.mark.parametrize(
    ("kind", "recipe", "through"),
    [
        ("llama", {"scheme": "FP8", "kv_cache_scheme": FP8 | {"strategy": "attn_head"}}, "kv_cache_quant"),
        ("llama", {"scheme": "W8A8"}, "scaled_mm"),
        ("llama", {"scheme": "W4A8"}, "int8_quant"),
        ("llama", {"scheme": "W4A16_ASYM"}, "awq_matmul"),
        ("llama", {"scheme": "MXFP4"}, "mx_matmul"),
        ("llama", {"scheme": "MXFP8A16"}, "weight_matmul"),
        ("llama", group("Linear", weights={"num_bits": 3, "group_size": 128}), "weight_matmul"),
        ("llama", group("Linear", weights={"num_bits": 8, "group_size": 128, "symmetric": False}), "weight_matmul"),
        ("llama", group("Embedding", weights={"num_bits": 4, "group_size": 64}), "awq_dequant"),
        ("qwen3_moe", {"scheme": "FP8_BLOCK"}, "through moe"),
        ("qwen3_moe", {"scheme": "NVFP4"}, "through moe"),
    ],
)
def test_llmcompressor(source, agrees, tmp_path, kind, recipe, through):
    llmcompressor = pytest.importorskip("llmcompressor")
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from datasets import Dataset
    from llmcompressor.modifiers.quantization import QuantizationModifier

    folder = source(kind, **MOE if "moe" in kind else {})
    data = Dataset.from_dict({"input_ids": [list(range(2, 34))], "attention_mask": [[1] * 32]})
    modifier = QuantizationModifier(ignore=["lm_head", "re:.*mlp.gate$"], **recipe)
    model = llmcompressor.oneshot(model=load(folder), processor=str(folder), recipe=modifier, dataset=data)
    theirs = {}
    for name, module in model.named_modules():
        if weights := getattr(getattr(module, "quantization_scheme", None), "weights", None):
            scale, zero, outer = (
                getattr(module, f"weight_{each}", None) for each in ("scale", "zero_point", "global_scale")
            )
            theirs[name] = fake_quantize(module.weight, scale, zero, weights, global_scale=outer)
    model.save_pretrained(tmp_path / "out", save_compressed=True)
    flags = ["--generate", *["--kv-cache-dtype=fp8"] * ("kv_cache_scheme" in recipe)]
    agrees(tmp_path / "out", theirs, through=through, flags=flags)


@pytest.mark.parametrize("kept", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize(
    ("preset", "through"), [("FP8_DEFAULT_CFG", "scaled_mm"), ("NVFP4_DEFAULT_CFG", "nvfp4_matmul")]
)
def test_modelopt(source, agrees, tmp_path, preset, through, kept):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from safetensors.torch import load_file

    out, tokens = tmp_path / "out", torch.arange(2, 34)[None]
    model = quantization.quantize(load(source()), getattr(quantization, preset), lambda model: model(tokens))
    model.forward = lambda *arguments, **options: None  # the export calls it, and its FP4 needs a GPU
    export_hf_checkpoint(model, export_dir=out)
    stored, theirs = load_file(out / "model.safetensors"), {}
    for name in (name.removesuffix(".weight") for name in stored if name.endswith("_proj.weight")):
        codes, scale, outer = (stored.get(f"{name}.weight{each}") for each in ("", "_scale", "_scale_2"))
        if outer is None:
            theirs[name] = from_quantized_weight(codes, scale, "fp8", torch.float32)
        else:
            packed = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            theirs[name] = packed.dequantize(scale=scale, double_scale=outer, block_sizes={-1: 16})
    if kept == "config.json":
        (out / "hf_quant_config.json").unlink()
    else:
        config = json.loads((out / "config.json").read_text())
        (out / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    agrees(out, theirs, through=through, flags=["--generate"])


@pytest.mark.parametrize(
    ("format", "settings", "through"),
    [
        ("auto_gptq", {"bits": 4, "sym": True}, "weight_matmul"),
        ("auto_gptq", {"bits": 4, "sym": False}, "weight_matmul"),
        ("auto_gptq", {"bits": 2, "sym": True}, "weight_matmul"),
        ("auto_gptq", {"bits": 3, "sym": True}, "weight_matmul"),
        ("auto_gptq", {"bits": 8, "sym": True, "group_size": -1}, "weight_matmul"),
        ("auto_round", {"bits": 4, "sym": True, "layer_config": {"down_proj": {"bits": 8}}}, "weight_matmul"),
        ("auto_awq", {"bits": 4, "sym": False}, "awq_matmul"),
    ],
)
def test_auto_round(source, agrees, tmp_path, format, settings, through):
    auto_round = pytest.importorskip("auto_round")
    options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "low_cpu_mem_usage": False}
    tuner = auto_round.AutoRound(str(source()), **options, **settings)
    model, _ = tuner.quantize()
    theirs = {name: module.weight.clone() for name, module in model.named_modules() if name.endswith("_proj")}
    tuner.save_quantized(str(tmp_path / "out"), format=format)
    agrees(next((tmp_path / "out").rglob("config.json")).parent, theirs, through=through, flags=["--generate"])


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's llama-quantize")
@pytest.mark.parametrize("qtype", ["Q4_K_M", "IQ4_XS", "Q5_0", "MXFP4_MOE"])
def test_llama_quantize_with_latent_attention_and_experts(agrees, tmp_path, qtype):
    wide, narrow, again = (tmp_path / f"{name}.gguf" for name in ("wide", "narrow", "again"))
    writer, rng = gguf.GGUFWriter(wide, "deepseek2"), np.random.default_rng(0)
    counts = {"block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    counts |= {"head_count": 2, "head_count_kv": 2, "vocab_size": 256, "rope_dimension_count": 64, "expert_count": 3}
    counts |= {"expert_used_count": 2, "expert_feed_forward_length": 256, "expert_shared_count": 0, "q_lora_rank": 0}
    counts |= {"kv_lora_rank": 256, "key_length_mla": 192, "value_length_mla": 128, "leading_dense_block_count": 0}
    for key, value in (counts | {"layer_norm_rms_eps": 1e-5, "tokenizer_model": "no_vocab"}).items():
        getattr(writer, f"add_{key}")(value)
    shapes = {
        "attn_k_b": (2, 256, 128),
        "attn_v_b": (2, 128, 256),
        "attn_output": (256, 256),
        "ffn_up_exps": (3, 256, 256),
    }
    for name, shape in {"token_embd": (256, 256), **{f"blk.0.{name}": shape for name, shape in shapes.items()}}.items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, 0.02, shape).astype(np.float16))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    subprocess.run(["llama-quantize", wide, narrow, qtype], check=True)
    subprocess.run(["llama-quantize", "--allow-requantize", narrow, again, "F32"], check=True)
    theirs = {}
    for tensor in gguf.GGUFReader(again).tensors:
        name, data = tensor.name.removesuffix(".weight"), np.array(tensor.data)
        theirs |= {name: data} if data.ndim == 2 else {f"{name}.{index}": each for index, each in enumerate(data)}
    agrees(narrow, theirs, through="gguf_expert_matmul")
