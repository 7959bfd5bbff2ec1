"""The adapters on mocks of vLLM's releases."""

import sys
from types import SimpleNamespace

import pytest
import torch

from conformance import Unavailable
from conformance.backends import aiter, aiter_paged, vllm_engine
from conformance.backends.vllm import Vllm, kernels, schemas, sources
from conformance.executors.inspection import inspect_backend
from conformance.ops import all_ops

ROUTER = "Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, Tensor gating_output"
SIZES = "SymInt size_k, SymInt size_n, int num_bits"


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    """Registers ops that record their arguments, as the libraries of a release."""
    namespace, calls = f"mock_vllm_{abs(hash(request.node.name))}", []
    library = torch.library.Library(namespace, "FRAGMENT")
    monkeypatch.setenv(kernels.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(kernels, "load", lambda: ("_C",))
    monkeypatch.setattr(kernels, "_NAMESPACES", (namespace,))

    def register(version, **ops):
        (tmp_path / "_version.py").write_text(f"__version__ = version = '{version}'")
        for op, arguments in ops.items():
            library.define(f"{op}({arguments}) -> ()")
            library.impl(op, lambda *values: calls.append(values), "CPU")
        return calls

    yield register
    for name in (*schemas.ARGUMENTS, "int8_utils", "unified_attention"):
        vars(kernels).pop(name, None)
        vars(sources).pop(name, None)


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("bool renormalize, Tensor? bias", (True, None)),
        ("bool renormalize, Tensor? bias, float routed_scaling_factor, Tensor? is_padding", (True, None, 1.0, None)),
        ("Tensor? bias, bool renormalize, int later=3", (None, True)),
    ],
)
def test_a_router_is_called_by_the_names_in_its_schema(release, rest, expected):
    calls, backend, x = release("0.36.0", topk_sigmoid=f"{ROUTER}, {rest}"), Vllm(), torch.zeros(3, 8)
    backend.setup()
    weights, ids = backend.topk_sigmoid(x, 2, renormalize=True, bias=None, routed_scale=None)
    assert calls == [(weights, ids, calls[0][2], x, *expected)]


@pytest.mark.parametrize(
    ("arguments", "count"),
    [(f"Tensor b_q_weight, Tensor perm, {SIZES}, bool is_a_8bit", 6), (f"Tensor b_q_weight, {SIZES}", 4)],
)
def test_marlins_retired_arguments_are_left_out(release, arguments, count):
    calls = release("0.36.0", gptq_marlin_repack=arguments)
    kernels.gptq_marlin_repack(torch.zeros(1), torch.zeros(0), 128, 64, 4, False)
    assert len(calls[0]) == count
    assert [value for value in calls[0] if type(value) is int] == [128, 64, 4]


@pytest.mark.parametrize(
    ("rest", "culprit"),
    [
        ("bool renormalize", "bias"),
        ("bool renormalize, Tensor bias", "bias"),
        ("str renormalize, Tensor? bias", "renormalize"),
        ("bool renormalize, Tensor? bias, int capacity", "capacity"),
    ],
)
def test_a_release_with_an_unknown_schema_is_unavailable(release, rest, culprit):
    release("0.99.0", topk_softmax=f"{ROUTER}, {rest}")
    with pytest.raises(Unavailable, match=rf"vLLM 0\.99\.0 has other schemas .*: topk_softmax differs in {culprit}$"):
        Vllm().setup()


def test_an_op_that_a_release_lacks_names_the_release(release):
    release("0.36.0")
    with pytest.raises(AttributeError, match=r"ggml_dequantize is in none of the libraries found of vLLM 0\.36\.0"):
        kernels.ggml_dequantize()


@pytest.mark.parametrize(("version", "reason"), [("0.99.0", "not of vLLM 0.99.0"), ("0.22.1", "has no .*int8_utils")])
def test_source_is_refused_if_unknown_or_missing(release, version, reason):
    release(version)
    with pytest.raises(ImportError, match=reason):
        sources.int8_utils.per_token_quant_int8(None)


def test_functions_are_taken_from_a_file_without_its_imports(release, tmp_path, monkeypatch):
    release("0.22.1")
    for module in ("triton", "triton.language"):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace())
    path = tmp_path / "model_executor/layers/quantization/utils/int8_utils.py"
    path.parent.mkdir(parents=True)
    path.write_text(
        "import vllm.absent\n"
        "if current_platform.is_rocm():\n    def round_int8(x): return None\n"
        "else:\n    def round_int8(x): return round(x)\n"
        "def per_token_quant_int8(x): return round_int8(x)\n"
    )
    assert sources.int8_utils.per_token_quant_int8(2.7) == 3


def test_attention_gets_its_helpers_and_constants_in_the_known_release_alone(release, tmp_path, monkeypatch):
    for module in ("triton", "triton.language"):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace())
    folder = tmp_path / "v1/attention/ops"
    folder.mkdir(parents=True)
    (folder / "triton_attention_helpers.py").write_text("def halved(x): return x / 2\n")
    (folder / "triton_unified_attention.py").write_text(
        "import vllm.absent\ndef unified_attention(most=float8_info.max): return halved(most)\n"
    )
    release("0.36.0")
    with pytest.raises(ImportError, match=r"of vLLM 0\.22 is known, not of vLLM 0\.36\.0"):
        sources.unified_attention.unified_attention()
    release("0.22.1")
    assert sources.unified_attention.unified_attention() == 224


@pytest.mark.parametrize(
    ("op", "params", "methods"),
    [
        ("mla_prefill", {"head_size": 72, "v_head_size": 72, "non_causal": True}, {"flash_attention_3"}),
        ("mla_prefill", {"head_size": 72, "v_head_size": 72, "dtype": "float8_e4m3fn"}, set()),
        ("mla_prefill", {"head_size": 256, "v_head_size": 64}, set()),
        ("kv_cache_quant", {}, {"reshape_and_cache"}),
        ("kv_cache_quant", {"page_size": 16}, {"reshape_and_cache", "triton_cache"}),
        ("kv_cache_quant", {"page_size": 16, "granularity": "token"}, {"triton_cache_per_token"}),
        ("kv_cache_quant", {"page_size": 16, "format": "int8"}, set()),
        ("mla_decode", {"format": "deepseek", "page_size": 64}, set()),
        ("mla_decode", {"format": "deepseek", "page_size": 64, "topk": 128}, {"flash_mla_sparse"}),
        ("mla_decode", {"dtype": "float8_e4m3fn", "page_size": 64, "queries": 2, "mixed": True}, set()),
    ],
)
def test_a_case_goes_to_the_kernels_that_serve_it(op, params, methods):
    bound, claimed = all_ops()[op].bind(params), inspect_backend(Vllm, "vllm").methods
    assert {method.name for method in claimed if method.op == op and not method.refusal(bound)} == methods


def bits(count):
    return {"quant_type": SimpleNamespace(size_bits=count)}


@pytest.mark.parametrize(
    ("name", "attributes", "stored", "scheme"),
    [
        ("CompressedTensorsW4A4Mxfp4", {}, torch.uint8, "mxfp4 x mxfp4"),
        ("CompressedTensorsW4A8Mxfp4", {}, torch.uint8, "mxfp4 x mxfp8_e4m3"),
        ("CompressedTensorsW8A8Mxfp8", {}, torch.float8_e4m3fn, "mxfp8_e4m3 x mxfp8_e4m3"),
        ("CompressedTensorsW8A8Mxfp8", {}, torch.int32, "mxfp8_e4m3 x mxfp8_e4m3"),
        ("QuarkW4A8_MXFP4_FP8", {}, torch.uint8, "mxfp4 x e4m3fn"),
        ("CompressedTensorsWNA16", bits(8), torch.int32, "int8"),
        ("CompressedTensorsWNA16", bits(4), torch.int32, "int4"),
        ("CompressedTensorsW4A16Fp4", {}, torch.int32, "nvfp4"),
        ("CompressedTensorsW4A4Fp4", {"use_a16": True}, torch.int32, "nvfp4"),
        ("CompressedTensorsW4A4Fp4", {"use_a16": False}, torch.uint8, "nvfp4 x nvfp4"),
        ("CompressedTensorsW8A16Fp8", {}, torch.int32, "e4m3fn"),
    ],
)
def test_the_engine_names_a_layers_scheme(name, attributes, stored, scheme):
    module = SimpleNamespace(
        scheme=type(name, (), attributes)(), quant_method=None, weight=torch.empty(0, dtype=stored)
    )
    report = vllm_engine._report(module, slice(0, 8), torch.bfloat16)
    assert (report["scheme"], report["scales"]) == (scheme, {})


class EarlierBuilder:
    def _init_fp8_prefill_ps_buffers(self, requests, longest, device):
        self.given = (requests, longest, device.type)

    def _build_fp8_prefill_ps_metadata(self, batch, common):
        batch.given = self.given


class LaterBuilder(EarlierBuilder):
    def _init_fp8_prefill_ps_buffers(self, requests, longest, max_num_batched_tokens, dtype, device):
        self.given = (requests, longest, max_num_batched_tokens, dtype, device.type, self.mla_dims.v_head_dim)


@pytest.mark.parametrize(
    ("builder", "given"), [(EarlierBuilder, (2, 3, "cpu")), (LaterBuilder, (2, 3, 5, torch.bfloat16, "cpu", 128))]
)
def test_aiter_sets_up_the_builder_of_either_release(builder, given, monkeypatch):
    modules = SimpleNamespace(
        AiterMLAMetadataBuilder=builder,
        AiterMLAImpl=type("Layer", (), {}),
        is_workspace_manager_initialized=lambda: True,
    )
    monkeypatch.setattr(aiter, "require", lambda *_: modules)
    backend = aiter.Aiter()
    backend.aiter = SimpleNamespace(mla_prefill_ps_asm_fwd=None, mla_reduce_v1=None)
    prepared = backend.vllm_layer(torch.zeros(5, 16, 192), torch.zeros(5, 16, 128), torch.tensor([0, 2, 5]), 0.25)
    assert prepared["batch"].given == given
    assert prepared["layer"]._fp8_prefill_one_scale is None


def test_aiter_is_given_a_slot_for_each_key():
    table, ends, lengths = (torch.tensor(each, dtype=torch.int32) for each in ([[3, 1], [2, 0]], [0, 2, 3], [3, 1]))
    _, bounds, slots, last_pages, longest = aiter_paged._slots(torch.zeros(4, 2, 576), table, ends, lengths)["batch"]
    assert (bounds.tolist(), slots.tolist(), last_pages.tolist(), longest) == ([0, 3, 4], [6, 7, 2, 4], [1, 1], 2)
    assert bounds.dtype == slots.dtype == torch.int32
