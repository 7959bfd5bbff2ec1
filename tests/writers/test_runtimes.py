"""The writers that come with libraries which the backends use too."""

import json

import numpy as np
import pytest
import torch


@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes(source, agrees, tmp_path, nested):
    bitsandbytes, transformers = pytest.importorskip("bitsandbytes"), pytest.importorskip("transformers")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(source(), quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path / "out")
    theirs = {
        name: bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        for name, module in model.named_modules()
        if isinstance(module, bitsandbytes.nn.Linear4bit)
    }
    agrees(tmp_path / "out", theirs, through="weight_matmul")


def test_mlx_in_each_of_its_formats_with_a_stack_and_an_embedding(agrees, tmp_path):
    mx = pytest.importorskip("mlx.core")
    layers = {f"model.layers.0.fc{bits}": {"bits": bits, "group_size": 32} for bits in (2, 3, 5, 6, 8)}
    layers["model.layers.0.fp4"] = {"bits": 4, "group_size": 32, "mode": "mxfp4"}
    layers["model.layers.0.fp8"] = {"bits": 8, "group_size": 32, "mode": "mxfp8"}
    layers["model.layers.0.nv"] = {"bits": 4, "group_size": 16, "mode": "nvfp4"}
    usual, stack, tensors, theirs = {"bits": 4, "group_size": 64}, "model.layers.0.mlp.switch_mlp", {}, {}
    for name in (*layers, "model.embed_tokens", f"{stack}.up_proj"):
        settings, shape = layers.get(name, usual), (2,) * name.startswith(stack) + (16, 128)
        parts = mx.quantize(mx.random.normal(shape, key=mx.random.key(0)).astype(mx.float16), **settings)
        tensors |= {f"{name}.{leaf}": part for leaf, part in zip(("weight", "scales", "biases"), parts, strict=False)}
        theirs[name] = np.array(mx.dequantize(*parts, **settings).astype(mx.float32))
    theirs |= {f"{stack}.{index}.up_proj": each for index, each in enumerate(theirs.pop(f"{stack}.up_proj"))}
    mx.save_safetensors(str(tmp_path / "model.safetensors"), tensors)
    (tmp_path / "config.json").write_text(json.dumps({"quantization": usual | layers}))
    agrees(tmp_path, theirs, through="weight_dequant")


def test_gpt_oss_as_transformers_unpacks_it(source, agrees):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    from safetensors.torch import load_file, save_file

    folder, stack, theirs = (
        source("gpt_oss", num_local_experts=3, num_experts_per_tok=2),
        "model.layers.0.mlp.experts",
        {},
    )
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for leaf in ("gate_up_proj", "down_proj"):
        experts, k, n = tensors.pop(f"{stack}.{leaf}").shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, blocks.shape[:3], dtype=torch.uint8)
        bias = torch.randn(experts, n).bfloat16()
        tensors |= {f"{stack}.{leaf}_blocks": blocks, f"{stack}.{leaf}_scales": scales, f"{stack}.{leaf}_bias": bias}
        theirs |= {f"{stack}.{e}.{leaf}": w.T for e, w in enumerate(mxfp4.convert_moe_packed_tensors(blocks, scales))}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    agrees(folder, theirs, through="passed: 6 layers: native, through moe", flags=["--generate"])
