"""What the adapters do around their libraries: loading, layouts, and reports of what is missing."""

import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from conformance import Unavailable
from conformance.backends.torch import gguf_blocks, layout
from conformance.backends.vllm import Vllm, kernels, marlin
from conformance.executors.discovery import find_backend
from conformance.executors.inspection import inspect_backend
from conformance.formats.gguf import BLOCK_TYPES
from conformance.ops import all_ops
from conformance.references.ggml import quantize

MODEL_OPS = {"load_checkpoint", "generate", "lm_eval"}


@pytest.mark.parametrize("name", ["torch", "torch-cuda"])
def test_torch_implements_all_kernel_ops(name):
    ops = {method.op for method in inspect_backend(find_backend(name), name).methods}
    assert ops - MODEL_OPS == all_ops().keys() - MODEL_OPS


@pytest.mark.parametrize("name", ["ggml", "quark", "quark-cuda", "torchao", "aiter"])
def test_a_missing_library_is_unavailable_with_a_remedy(name, monkeypatch):
    package = name.removesuffix("-cuda")
    for module in [package, *(module for module in sys.modules if module.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    backend = find_backend(name)
    assert inspect_backend(backend, name).methods
    with pytest.raises(Unavailable, match=f"{package}.* cannot be imported .*; install"):
        backend().setup()


@pytest.mark.parametrize("qtype", BLOCK_TYPES)
def test_torch_decodes_any_bytes_as_gguf_does(qtype):
    blocks = np.random.default_rng(0).integers(0, 256, (700, 3 * BLOCK_TYPES[qtype].size), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[qtype])
    np.testing.assert_array_equal(gguf_blocks.decode(torch.from_numpy(blocks), qtype).numpy(), expected)


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_codes_are_packed_as_one_little_endian_stream(bits):
    codes = [(37 * index + 11) % (1 << bits) for index in range(32)]
    stream = sum(code << bits * index for index, code in enumerate(codes)).to_bytes(4 * bits, "little")
    packed = layout.pack(torch.tensor([codes]), bits)
    assert bytes(packed[0].tolist()) == stream
    assert layout.unpack(packed, bits)[0].tolist() == codes


@pytest.mark.parametrize(("qtype", "most"), [("Q2_K", 0.35), ("Q6_K", 0.03), ("IQ4_XS", 0.1), ("NVFP4", 0.15)])
def test_ggml_quantizes_what_gguf_cannot(qtype, most):
    pytest.importorskip("ggml")
    weights = np.random.default_rng(0).standard_normal((4, 512))
    decoded = gguf.dequantize(quantize(weights, qtype), gguf.GGMLQuantizationType[qtype])
    assert np.linalg.norm(decoded - weights) < most * np.linalg.norm(weights)


def test_quantizing_without_ggml_is_unavailable(monkeypatch):
    monkeypatch.setitem(sys.modules, "ggml", None)
    with pytest.raises(Unavailable, match=r"Q4_K needs ggml"):
        quantize(np.ones((1, 256)), "Q4_K")


class TestVllm:
    @pytest.fixture(autouse=True)
    def forget_the_libraries(self):
        kernels.load.cache_clear()
        yield
        kernels.load.cache_clear()

    @pytest.mark.parametrize(
        ("folder", "file", "reason"),
        [
            ("absent", None, "which is no folder"),
            (".", None, "holds none of _C_stable_libtorch.abi3.so"),
            (".", "_moe_C.abi3.so", "_moe_C.abi3.so does not load under torch"),
        ],
    )
    def test_a_bad_folder_is_named(self, folder, file, reason, tmp_path, monkeypatch):
        monkeypatch.setenv(kernels.FOLDER_VARIABLE, str(tmp_path / folder))
        if file:
            (tmp_path / file).write_text("no library")
        with pytest.raises(Unavailable, match=reason):
            Vllm().setup()

    def test_an_installed_package_is_found_and_not_imported(self, tmp_path, monkeypatch):
        package = tmp_path / "vllm"
        (package / "vllm_flash_attn").mkdir(parents=True)
        (package / "__init__.py").write_text("raise SystemExit")
        (package / "_version.py").write_text("__version__ = version = '0.22.1'")
        libraries = [package / "_moe_C.abi3.so", package / "vllm_flash_attn" / "_vllm_fa3_C.abi3.so"]
        for library in libraries:
            library.touch()
        loaded = []
        monkeypatch.delenv(kernels.FOLDER_VARIABLE, raising=False)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(torch.ops, "load_library", loaded.append)
        assert (kernels.load(), kernels.version()) == (("_moe_C", "_vllm_fa3_C"), "0.22.1")
        assert loaded == [str(library) for library in libraries]

    def test_marlins_tiles_are_the_fragments_of_an_mma(self):
        """Thread t of a warp holds rows 2(t%4) + {0, 1, 8, 9} of columns t//4 + {0, 8}, in each of four tiles."""
        for row, column in [(0, 0), (1, 0), (8, 0), (0, 8), (5, 19), (15, 63)]:
            weight = torch.zeros(16, 8, dtype=torch.int32)
            weight[row, column // 8] = 1 << 4 * (0, 4, 1, 5, 2, 6, 3, 7)[column % 8]
            thread, nibble = 4 * (column % 8) + row % 8 // 2, 4 * (row % 2) + 2 * (column % 16 // 8) + row // 8
            expected = torch.zeros(1, 128, dtype=torch.int32)
            expected[0, 4 * thread + column // 16] = 1 << 4 * nibble
            assert torch.equal(marlin.tiled(weight), expected)


@pytest.mark.parametrize("extra_arguments", [0, 1])
def test_aiter_is_called_with_either_signature_of_its_reduction(extra_arguments):
    """Only the adapter's plumbing: the stand-in computes no attention."""

    def reduce(*arguments):
        if len(arguments) != 8 + extra_arguments:
            raise TypeError
        arguments[-2].fill_(arguments[0].shape[0])

    backend, calls = find_backend("aiter")(), []
    backend.device = "cpu"
    backend.aiter = SimpleNamespace(
        get_ps_metadata_info_v1=lambda **_: [(size, torch.int32) for size in (2, 9, (4, 8), 3, (2, 2), 2)],
        get_ps_metadata_v1=lambda *_, **__: None,
        mla_prefill_ps_asm_fwd=lambda *arguments: calls.append(arguments),
        mla_reduce_v1=reduce,
    )
    q, v, ends = torch.zeros(5, 16, 192), torch.zeros(5, 16, 128), torch.tensor([0, 2, 5], dtype=torch.int32)
    out = backend.direct(q, q, v, 0.25, 2.0, None, 4.0, **backend.schedule(q, ends, None))
    assert out.shape == v.shape and (out == 2 * 256).all()
    assert calls[0][8:11] == (3, 0.25, True) and [scale.item() for scale in calls[0][14:]] == [2, 1, 4]
