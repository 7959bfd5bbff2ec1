import json
import pickle

import gguf
import numpy as np
import pytest

from conformance.errors import InputError
from conformance.formats.dtypes import load, store
from conformance.models import tiny
from conformance.models.tiny.model import Model, random_model
from conformance.models.tiny.written import WRITERS
from conformance.references.checkpoint.configs import matches
from conformance.references.checkpoint.dialects import read_config
from conformance.references.checkpoint.flaws import header_flaws, header_remarks, value_flaws
from conformance.references.checkpoint.reader import open_checkpoint
from conformance.references.checkpoint.remarks import Flaw, Gap
from conformance.references.checkpoint.values import value_remarks

Q = "model.layers.0.self_attn.q_proj"


def flaws(path):
    checkpoint = open_checkpoint(path)
    return [*header_flaws(checkpoint), *value_flaws(checkpoint)]


def read(folder, settings, **tensors):
    Model({"quantization_config": settings}, {f"fc.{name}": value for name, value in tensors.items()}).save(folder)
    return open_checkpoint(folder).layers["fc"].read()


def words(*rows):
    return np.array(rows, np.uint32).view(np.int32)


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize("name", WRITERS)
def test_a_sound_checkpoint_has_no_flaws_and_reads_back_near_its_source(name):
    checkpoint = open_checkpoint(tiny.checkpoint(name))
    assert flaws(checkpoint.path) == []
    kind = checkpoint.settings.get("model_type", "llama")
    source = random_model(kind, faint_values=checkpoint.dtype == "bfloat16").tensors
    names = (
        {"blk.0.attn_v": "model.layers.0.self_attn.v_proj"}
        if name == "llama-gguf"
        else {n: n for n in checkpoint.layers}
    )
    for stored, original in names.items():
        wanted = load(source[f"{original}.weight"])
        error = np.linalg.norm(checkpoint.layers[stored].read().dequantized() - wanted) / np.linalg.norm(wanted)
        assert error < (0.12 if "int4" in name or "awq" in name else 0.03)


def test_awq_nibbles_are_interleaved(tmp_path):
    settings = {"quant_method": "awq", "bits": 4, "group_size": -1}
    tensors = {
        "qweight": words([0x75316420]),
        "qzeros": words([0x11111111]),
        "scales": np.full((1, 8), 0.5, np.float16),
    }
    assert read(tmp_path, settings, **tensors).dequantized().tolist() == [[(code - 1) / 2] for code in range(8)]


def test_quark_int4_is_twos_complement(tmp_path):
    weight = {"dtype": "int4", "qscheme": "per_group", "group_size": 1, "symmetric": True}
    settings = {"quant_method": "quark", "global_quant_config": {"weight": weight}, "export": {"pack_method": "order"}}
    weights = read(tmp_path, settings, weight=words([0xFE987210]), weight_scale=np.full((1, 8), 2, np.float16))
    assert weights.dequantized()[:, 0].tolist() == [0, 2, 4, 14, -16, -14, -4, -2]


def test_compressed_int4_is_offset_and_follows_its_group_index(tmp_path):
    settings = compressed("pack-quantized", num_bits=4, type="int", strategy="group", group_size=4)
    scale, index = np.array([[1, 10]], np.float16), np.array([1, 0] * 4, np.int32)
    weights = read(tmp_path, settings, weight_packed=words([0xFEDCBA90]), weight_scale=scale, weight_g_idx=index)
    assert weights.dequantized().tolist() == [[-80, 1, 20, 3, 40, 5, 60, 7]]


def test_compressed_nvfp4_divides_by_its_global_scale(tmp_path):
    settings = compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16)
    scales = {"weight_scale": store([[3]], "e4m3fn"), "weight_global_scale": np.array([4], np.float32)}
    weights = read(tmp_path, settings, weight_packed=np.full((1, 8), 0xF1, np.uint8), **scales)
    assert weights.dequantized().tolist() == [[0.375, -4.5] * 8]


@pytest.mark.parametrize(
    ("pattern", "layer", "matched"),
    [
        ("mlp.gate", "model.layers.0.mlp.gate", True),
        ("mlp.gate", "model.layers.0.mlp.gate_up_proj", False),
        ("model.layers.1", "model.layers.10.mlp.up_proj", False),
        ("*.qkv_proj", "model.layers.0.self_attn.v_proj", True),
        ("*gate*", "model.layers.0.mlp.up_proj", False),
        ("re:.*gate$", "model.layers.0.mlp.gate_proj", False),
    ],
)
def test_ignore_lists_match_whole_names(pattern, layer, matched):
    assert matches(pattern, layer) is matched


def test_one_kv_scale_serves_both_sides_and_two_stay_apart():
    single = open_checkpoint(tiny.checkpoint("llama-fp8-kv-scale")).kv_scales()["model.layers.0.self_attn"]
    split = open_checkpoint(tiny.checkpoint("llama-fp8-k-v-scales")).kv_scales()["model.layers.0.self_attn"]
    assert single == pytest.approx((5 / 448, 5 / 448))
    assert split == pytest.approx((5 / 448, 13 / 2048 / 448))


def test_a_checkpoint_larger_than_memory_is_read_a_layer_at_a_time(tmp_path):
    size = 1 << 40
    huge = {"dtype": "F16", "shape": [1 << 20, 1 << 19], "data_offsets": [4, 4 + size]}
    header = json.dumps(
        {"a.weight": {"dtype": "F16", "shape": [1, 2], "data_offsets": [0, 4]}, "b.weight": huge}
    ).encode()
    (tmp_path / "config.json").write_text("{}")
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + np.array([1, 2], np.float16).tobytes())
        file.truncate(file.tell() + size)  # sparse
    layers = open_checkpoint(tmp_path).layers
    assert layers["a"].read().dequantized().tolist() == [[1, 2]]
    assert layers["b"].shape == (1 << 20, 1 << 19)
    (tmp_path / "model.safetensors").unlink()


@pytest.mark.parametrize(("name", "file"), [("llama-fp8", "model.safetensors"), ("llama-gguf", "model.gguf")])
def test_a_truncated_file_names_itself_and_the_tensor(copied, name, file):
    path = copied(name) / file
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(InputError, match=rf"{file}: [\w.]+\.weight is truncated"):
        open_checkpoint(path.parent)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=f"{file}: truncated inside its header"):
        open_checkpoint(path.parent)


def test_a_missing_shard_names_a_tensor_of_it(copied):
    folder = copied("llama-fp8-k-v-scales")
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(InputError, match=r"00002-of-00003.safetensors: this shard is missing; it should hold model\."):
        open_checkpoint(folder)


def test_pickles_are_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(InputError, match=r"pytorch_model\.bin: pickled"):
        open_checkpoint(tmp_path)


def test_an_unknown_method_names_the_file_and_a_tensor(copied):
    folder = copied("llama-fp8", lambda tensors, config: config["quantization_config"].update(quant_method="fp9"))
    with pytest.raises(InputError, match=r"config.json: the quant_method 'fp9' is unknown.*_proj\.weight"):
        open_checkpoint(folder)


def put(name, value):
    return lambda tensors, config: tensors.update({name: np.asarray(value, np.float32)})


def drop(name):
    return lambda tensors, config: tensors.pop(name)


def configure(**settings):
    return lambda tensors, config: config["quantization_config"].update(settings)


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("llama-fp8", put(f"{Q}.weight_scale", np.nan), f"{Q}.weight_scale is NaN"),
        ("llama-fp8", put(f"{Q}.weight_scale", 0), f"{Q}.weight_scale is zero"),
        ("llama-fp8", put(f"{Q}.input_scale", -1), f"{Q}.input_scale is negative"),
        ("llama-fp8", put(f"{Q}.weight_scale", np.ones(7)), f"{Q}.weight_scale has the shape [7]"),
        ("llama-fp8", drop(f"{Q}.weight_scale"), f"{Q}.weight_scale is missing"),
        ("llama-fp8", drop(f"{Q}.input_scale"), f"{Q}.input_scale is missing"),
        ("llama-fp8", drop(f"{Q}.weight"), f"{Q}.weight is missing"),
        ("llama-fp8", configure(ignored_layers=[Q]), "the config leaves this layer unquantized"),
        ("llama-fp8", configure(kv_cache_scheme="static"), "self_attn.k_scale is missing"),
        ("llama-fp8", lambda tensors, config: config.pop("quantization_config"), "leaves this layer unquantized"),
        ("llama-fp8", lambda tensors, config: config.update(hidden_size=512), "hidden_size calls for 512"),
        ("llama-fp8", lambda tensors, config: config.update(num_hidden_layers=3), "3 decoder layers"),
        ("llama-fp8-skip-qkv", configure(ignored_layers=[]), "is float16, but the config says e4m3fn"),
        ("llama-fp8-k-v-scales", drop("model.layers.1.self_attn.v_scale"), "1.self_attn.v_scale is missing"),
        ("llama-fp8-kv-scale", put("model.layers.0.self_attn.kv_scale", np.inf), "kv_scale is infinite"),
        ("llama-compressed-int8", put(f"{Q}.weight_scale", 1), "needs [256, 1]"),
        ("moe-awq", configure(group_size=32), "scales has the shape"),
    ],
)
def test_flaws_are_named(copied, name, change, said):
    assert any(said in flaw for flaw in flaws(copied(name, change)))


def test_a_flaw_names_its_layer_whatever_its_words_are(tmp_path):
    """The first name has a space, and the message of the second speaks of another tensor."""
    weight, settings = store(np.ones((2, 2)), "e4m3fn"), {"quant_method": "fp8", "activation_scheme": "dynamic"}
    tensors = {"a b.weight": weight, "b.weight": weight, "b.weight_scale": np.float32([1]), "c.scales": np.float32([1])}
    Model({"quantization_config": settings}, tensors).save(tmp_path)
    found = pickle.loads(pickle.dumps(flaws(tmp_path)))
    assert [flaw.layer for flaw in found] == ["a b", "c"]
    assert found[1] == f"{tmp_path}/model.safetensors: c.scales is a scale, but c.weight is missing"


def test_a_row_of_zeros_may_have_a_zero_scale(copied):
    def prune(tensors, config):
        tensors[f"{Q}.weight"][3] = tensors[f"{Q}.weight_scale"][3] = 0

    assert flaws(copied("llama-compressed-int8", prune)) == []


def remarks(path):
    checkpoint = open_checkpoint(path)
    return [*header_remarks(checkpoint), *value_remarks(checkpoint)]


def both(*changes):
    return lambda tensors, config: [change(tensors, config) for change in changes]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (configure(rotate_inputs=True), "the key 'rotate_inputs' of the config"),
        (both(configure(scale_name="s"), drop(f"{Q}.weight_scale")), "the key 'scale_name' may explain that"),
        (put(f"{Q}.pre_quant_scale", np.ones(256)), "pre_quant_scale is unknown"),
        (both(drop(f"{Q}.weight_scale"), put(f"{Q}.step", 1)), "step is unknown"),
        (both(drop(f"{Q}.weight_scale"), put(f"{Q}_step", 1)), "q_proj_step is unknown"),
        (put(f"{Q}.lora.weight", np.ones((2, 256))), "lora.weight is unknown"),
        (put(f"{Q}.weight_scale", np.ones((256, 1))), "has the shape [256, 1]"),
        (put(f"{Q}.weight_scale_2", 1), "has no known meaning for e4m3fn"),
        (lambda tensors, config: tensors.update({"memory.codes": np.ones(4, np.int16)}), "int16 of [4], in no known"),
        (lambda tensors, config: tensors.update({f"{Q}.weight": np.ones((256, 64), np.int32)}), "is int32, but"),
        (
            lambda tensors, config: config.update(quant_recipe_config=config.pop("quantization_config")),
            "the key 'quant_recipe_config'",
        ),
    ],
)
def test_what_is_unknown_is_named_and_is_no_flaw(copied, change, said):
    found = remarks(copied("llama-fp8", change))
    assert {type(remark) for remark in found} == {Gap}
    assert any(said in remark for remark in found)


def test_an_unknown_key_does_not_excuse_a_nan(copied):
    folder = copied("llama-fp8", both(configure(novel=1), put(f"{Q}.weight_scale", np.nan)))
    assert [type(remark) for remark in remarks(folder)] == [Gap, Flaw]


def test_a_layer_that_its_peers_have_is_missed(copied):
    folder = copied("llama-fp8", both(*(drop(f"{Q}.{leaf}") for leaf in ("weight", "weight_scale", "input_scale"))))
    assert flaws(folder) == [f"{folder}: {Q} is missing, though its peers have one"]


GPTQ = {"qweight": words([0x76543210] * 8), "scales": np.array([[1] * 8, [10] * 8], np.float16)}


@pytest.mark.parametrize(("format", "zero"), [("gptq", 3), ("gptq_v2", 2)])
def test_gptq_follows_its_format_and_its_group_index(tmp_path, format, zero):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 4, "sym": False, "checkpoint_format": format}
    tensors = {"qzeros": words([0x22222222], [0x22222222]), "g_idx": np.array([1, 0] * 4, np.int32)}
    wanted = (np.arange(8) - zero) * np.array([10, 1] * 4)
    assert read(tmp_path, settings, **GPTQ, **tensors).dequantized().tolist() == [wanted.tolist()] * 8


@pytest.mark.parametrize(
    ("zeros", "index", "said"),
    [(0x88888888, [0] * 4 + [1] * 4, "stands for 9, but symmetric"), (0x77777777, [0, 2] * 4, "there are 2 groups")],
)
def test_gptq_flaws(tmp_path, zeros, index, said):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 4}
    read(tmp_path, settings, **GPTQ, qzeros=words([zeros], [zeros]), g_idx=np.array(index, np.int32))
    (flaw,) = flaws(tmp_path)
    assert said in flaw


def test_gptq_dynamic_changes_and_excludes_layers():
    dynamic = {r"-:.*\.0\.": {}, r"+:.*down": {"bits": 8}}
    config = read_config({"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": dynamic})
    schemes = [str(config.scheme(name)) for name in ("l.0.down", "l.1.down", "l.1.up")]
    assert schemes == ["unquantized", "int8:group32", "int4:group32"]


def test_deepseek_v4_has_fp4_experts_and_16_bit_layers_that_it_does_not_list(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    tensors = {"attn.wq_a.weight": store([[1, 2]], "e4m3fn"), "attn.wq_a.scale": np.uint8([[126]])}
    tensors |= {"ffn.experts.0.w1.weight": np.full((1, 16), 0x31, np.int8), "ffn.experts.0.w1.scale": np.uint8([[128]])}
    tensors |= {"attn.indexer.weights_proj.weight": np.ones((2, 2), np.float16)}
    named = {f"layers.0.{name}": tensor for name, tensor in tensors.items()}
    Model({"expert_dtype": "fp4", "quantization_config": settings}, named).save(tmp_path)
    weights = [layer.read().dequantized()[0, :2].tolist() for layer in open_checkpoint(tmp_path).layers.values()]
    assert (remarks(tmp_path), weights) == ([], [[1, 1], [0.5, 1], [1, 3]])


@pytest.mark.parametrize("is_by_input", [False, True])
def test_a_stack_is_taken_apart_whichever_way_it_lies(tmp_path, is_by_input):
    stacks = {"gate_up_proj": np.arange(48.0).reshape(2, 6, 4), "down_proj": np.ones((2, 4, 3))}
    stacks["down_proj"][1, 0, 0] = np.nan
    stored = {f"mlp.experts.{name}": each.swapaxes(1, 1 + is_by_input).copy() for name, each in stacks.items()}
    Model({}, stored).save(tmp_path)
    layer = open_checkpoint(tmp_path).layers["mlp.experts.1.gate_up_proj"]
    assert layer.read().dequantized().tolist() == stacks["gate_up_proj"][1].tolist()
    assert [flaw.layer for flaw in flaws(tmp_path)] == ["mlp.experts.1.down_proj"]


def test_a_multimodal_model_has_its_depth_and_its_cache_in_its_decoder(tmp_path):
    names = [f"{tower}.layers.0.self_attn.k_proj.weight" for tower in ("language_model.model", "vision_tower.encoder")]
    tensors = dict.fromkeys(names, np.ones((2, 2), np.float16))
    tensors |= {f"language_model.model.layers.0.self_attn.{side}_scale": np.float32([1, 2]) for side in "kv"}
    cache = {"num_bits": 8, "type": "float", "strategy": "attn_head"}
    settings = {"quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": cache}}
    Model(settings | {"text_config": {"num_hidden_layers": 2, "num_key_value_heads": 2}}, tensors).save(tmp_path)
    assert remarks(tmp_path) == [f"{tmp_path}: the config has 2 decoder layers, but the tensors have 1"]


@pytest.mark.parametrize(
    ("qtype", "scale", "kinds"), [("Q8_0", 0.25, []), ("Q8_0", np.nan, [Flaw]), ("Q8_K", 1, [Gap])]
)
def test_a_gguf_global_scale_counts_and_an_unknown_type_is_no_flaw(tmp_path, qtype, scale, kinds):
    writer, kind = gguf.GGUFWriter(tmp_path / "model.gguf", "llama"), gguf.GGMLQuantizationType[qtype]
    ones = np.uint8([[0x00, 0x3C] + [1] * (gguf.GGML_QUANT_SIZES[kind][1] - 2)])
    writer.add_tensor("fc.weight", ones, raw_dtype=kind)
    writer.add_tensor("fc.scale", np.float32([scale]))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    assert [type(remark) for remark in remarks(tmp_path)] == kinds
    assert kinds or open_checkpoint(tmp_path).layers["fc"].read().dequantized().tolist() == [[0.25] * 32]
