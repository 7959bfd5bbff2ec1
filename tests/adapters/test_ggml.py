"""ggml's two backends: the graphs that they share, what is missing, and the Vulkan faults of docs/findings.md."""

import math
import os
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from conformance import Unavailable
from conformance.backends import ggml_library
from conformance.backends.ggml import Ggml
from conformance.backends.ggml_graph import PREC_F32, Operand
from conformance.backends.ggml_vulkan import GgmlVulkan
from conformance.executors.inspection import inspect_backend

Q4_0, F32 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.F32
ONES = gguf.quantize(np.ones(32, np.float32), Q4_0), Q4_0, (32, 1, 1, 1)
FOLDER = os.environ.get(ggml_library.FOLDER_VARIABLE)
needs_vulkan = pytest.mark.skipif(not FOLDER, reason=f"{ggml_library.FOLDER_VARIABLE} is not set")


def started(kind):
    backend = kind()
    try:
        backend.setup()
    except Unavailable as missing:
        pytest.skip(str(missing))
    return backend


@pytest.mark.parametrize("kind", [Ggml, GgmlVulkan])
def test_both_claim_the_gguf_ops(kind):
    ops = {method.op for method in inspect_backend(kind, kind.name).methods}
    assert ops >= {"gguf_dequant", "gguf_matvec", "gguf_matmul", "gguf_expert_matmul", "gguf_attention"}


@pytest.mark.parametrize(
    ("tensor", "kind", "extents"),
    [
        (torch.zeros(5, 3, 36, dtype=torch.uint8), "Q4_0", (64, 3, 5, 1)),
        (torch.zeros(2, 7, dtype=torch.bfloat16), "F32", (7, 2, 1, 1)),
        (torch.zeros(2, 3, 4, 5), "F16", (5, 4, 3, 2)),
        (torch.zeros(6, dtype=torch.int32), "I32", (6, 1, 1, 1)),
    ],
)
def test_extents_count_elements_from_the_innermost_axis(tensor, kind, extents):
    assert Operand(tensor, kind).extents == extents


@pytest.mark.parametrize("per_choice", [None, True])
@pytest.mark.parametrize("kind", [Ggml, GgmlVulkan])
def test_each_token_meets_its_experts(kind, per_choice):
    """Expert e's weights are all e + 1, and rows of 127 times a power of two are exact in int8."""
    weights = np.arange(1, 4, dtype=np.float32)[:, None, None] * np.ones((3, 4, 32), np.float32)
    blocks, ids = torch.from_numpy(gguf.quantize(weights, Q4_0)), torch.tensor([[2, 0], [1, 2]], dtype=torch.int32)
    sizes = 127 * torch.tensor([[1.0, 2], [4, 8]] if per_choice else [[1.0], [4]])
    x = sizes[..., None].repeat(1, 1, 32).squeeze(1).half()
    graph = started(kind).experts_graph(x, blocks, ids, "Q4_0", per_choice)["graph"]
    expected = (32 * sizes * (ids + 1))[..., None].expand(2, 2, 4)
    assert torch.equal(graph.compute(), expected)
    x.neg_()
    assert torch.equal(graph.compute(), -expected)


@pytest.mark.parametrize(("sinks", "soft_cap"), [(None, None), (torch.tensor([0.0, 1, 2, 3]), 2.0)])
def test_each_head_attends_to_its_own_keys(sinks, soft_cap):
    """Rows are constant, so that a logit is the product of a query's number and a key's."""
    q, k, v = torch.arange(8.0).view(2, 4) / 8, torch.tensor([[1.0, 2], [4, -1], [2, 1]]), torch.arange(6.0).view(3, 2)
    mask = torch.tensor([[0, -1, -math.inf], [0, 0, 0]])
    rows = [each[..., None].repeat(1, 1, 32) for each in (q, k, v)]
    blocks = (torch.from_numpy(gguf.quantize(each.numpy(), Q4_0)) for each in rows[1:])
    prepared = started(Ggml).attention_graph(rows[0], *blocks, mask.half(), sinks, 1 / 32, "Q4_0", "Q4_0", soft_cap)
    k, v = (each.T.repeat_interleave(2, 0) for each in (k, v))
    logits = q[..., None] * k
    weights = ((soft_cap * (logits / soft_cap).tanh() if soft_cap else logits) + mask[:, None]).exp()
    expected = (weights * v).sum(2) / (weights.sum(2) + (0 if sinks is None else sinks.exp()))
    torch.testing.assert_close(prepared["graph"].compute(), expected[..., None].expand(2, 4, 32), rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "no build of ggml"), ("", "cannot be loaded"), ("no library", "cannot be loaded")]
)
def test_a_missing_build_is_unavailable_with_a_remedy(content, reason, tmp_path, monkeypatch):
    monkeypatch.setenv(ggml_library.FOLDER_VARIABLE, "" if content is None else str(tmp_path))
    if content:
        (tmp_path / "libggml-vulkan.so").write_text(content)
    with pytest.raises(Unavailable, match=f"{reason}.*; set {ggml_library.FOLDER_VARIABLE}"):
        GgmlVulkan().setup()


@needs_vulkan
def test_a_missing_driver_is_unavailable_with_a_remedy(tmp_path):
    code = "from conformance.backends.ggml_vulkan import GgmlVulkan; GgmlVulkan().setup()"
    env = {**os.environ, "VK_DRIVER_FILES": str(tmp_path / "absent.json")}
    errors = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=False).stderr
    assert "Unavailable: ggml finds no Vulkan device" in errors and "lavapipe" in errors


def test_what_has_no_shader_is_refused_and_not_run_elsewhere():
    with pytest.raises(RuntimeError, match="does not support this GET_ROWS"):
        started(GgmlVulkan).rows_graph(torch.zeros(1, 66, dtype=torch.uint8), "TQ2_0")


def test_an_output_that_no_buffer_holds_is_a_lack_of_memory():
    x, blocks = torch.zeros(1 << 20, 32), torch.zeros(1 << 20, 18, dtype=torch.uint8)
    with pytest.raises(MemoryError, match="largest buffer"):
        started(GgmlVulkan).product_graph(x, blocks, "Q4_0")


def on_first_device():
    ggml = ggml_library.load()
    ggml.device = ggml.ggml_backend_reg_dev_get(ggml.ggml_backend_vk_reg(), 0)
    return ggml


def computed(ggml, operation, *operands):
    """Each operand is an array, its type and its four extents. What is not written is -1."""
    backend = ggml.ggml_backend_dev_init(ggml.device, None)
    context = ggml.ggml_init(ggml.ggml_init_params(1 << 20, None, True))
    leaves = [ggml.ggml_new_tensor_4d(context, kind, *extents) for _, kind, extents in operands]
    result, graph = operation(context, *leaves), ggml.ggml_new_graph_custom(context, 8, False)
    ggml.ggml_build_forward_expand(graph, result)
    ggml.ggml_backend_alloc_ctx_tensors(context, backend)
    out = np.full(math.prod(result.contents.ne), -1, np.float32)
    for tensor, array in zip((*leaves, result), (*(each[0] for each in operands), out), strict=True):
        ggml.ggml_backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
    assert ggml.ggml_backend_graph_compute(backend, graph) == 0
    ggml.ggml_backend_tensor_get(result, out.ctypes.data, 0, out.nbytes)
    return out


def print_long_batch(tokens):
    ggml, kinds = on_first_device(), gguf.GGMLQuantizationType
    print("ggml", ggml.ggml_version().decode(), flush=True)
    row = np.array(([0, 0x3C] + [1] * 32) * 64, np.uint8), kinds.Q8_0, (2048, 1, 1, 1)
    x = np.ones((tokens, 2048), np.float32), F32, (2048, 1, tokens, 1)
    ids = np.zeros(tokens, np.int32), kinds.I32, (1, tokens, 1, 1)
    print(np.unique(computed(ggml, ggml.ggml_mul_mat_id, row, x, ids)).tolist())


@needs_vulkan
@pytest.mark.parametrize(("tokens", "status", "said"), [(8191, 0, "[2048.0]"), (8192, -signal.SIGABRT, "too large")])
def test_the_experts_abort_on_a_long_batch(tokens, status, said, monkeypatch):
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    code = f"import runpy; runpy.run_path({__file__!r})['print_long_batch']({tokens})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stdout.startswith("ggml "), done.stderr
    if "NV_coopmat2" not in done.stderr or "ggml 0.12.0" not in done.stdout:
        pytest.skip("seen in ggml 0.12.0 with the NV_coopmat2 shaders")
    assert done.returncode == status and said in done.stdout + done.stderr


@needs_vulkan
class TestVulkanFindings:
    """With the C library called directly. Each test asserts what ggml 0.12.0 gives on lavapipe."""

    @pytest.fixture
    def ggml(self, monkeypatch):
        monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
        ggml = on_first_device()
        if ggml.ggml_version() != b"0.12.0" or b"llvmpipe" not in ggml.ggml_backend_dev_description(ggml.device):
            pytest.skip("seen in ggml 0.12.0 on lavapipe")
        return ggml

    def sum_of(self, ggml, values, tokens):
        """The product of a Q4_0 block of ones and a row of `values`, then zeros."""
        x = np.zeros((tokens, 32), np.float32)
        x[:, : len(values)] = values
        return computed(ggml, ggml.ggml_mul_mat, ONES, (x, F32, (32, tokens, 1, 1)))[0]

    @pytest.mark.parametrize(("values", "right"), [([40000, 40000], 80000), ([40000, 40000, -40000, -40000], 0)])
    def test_a_float16_sum_saturates(self, ggml, values, right):
        assert (self.sum_of(ggml, values, 1), self.sum_of(ggml, values, 9)) == (right, 65504)

    @pytest.mark.parametrize(("keys", "got"), [(512, 127), (768, 65504)])
    def test_attentions_running_output_saturates(self, ggml, keys, got):
        """Three queries of zeros with two heads, and keys and values that are all 127."""
        kind = gguf.GGMLQuantizationType.Q8_0
        cache = gguf.quantize(np.full((keys, 64), 127, np.float32), kind), kind, (64, keys, 1, 1)

        def attention(context, *operands):
            result = ggml.ggml_flash_attn_ext(context, *operands, None, 1.0, 0.0, 0.0)
            ggml.ggml_flash_attn_ext_set_prec(result, PREC_F32)
            return result

        out = computed(ggml, attention, (np.zeros(384, np.float32), F32, (64, 3, 2, 1)), cache, cache)
        assert out == pytest.approx(got, rel=0.01)

    def test_the_clamp_hides_nan(self, ggml):
        assert math.isnan(self.sum_of(ggml, [math.nan], 1)) and self.sum_of(ggml, [math.nan], 9) == -65504

    @pytest.mark.parametrize(("tokens", "last"), [(65536, 32), (65537, -1)])
    def test_the_experts_take_65536_tokens(self, ggml, tokens, last):
        x = np.ones((tokens, 32), np.float32), F32, (32, 1, tokens, 1)
        ids = np.zeros(tokens, np.int32), gguf.GGMLQuantizationType.I32, (1, tokens, 1, 1)
        assert computed(ggml, ggml.ggml_mul_mat_id, ONES, x, ids)[-2:].tolist() == [32, last]
