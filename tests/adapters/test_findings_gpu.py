"""The GPU faults of docs/findings.md, each on its smallest input, with the kernel called directly.

Each test asserts the wrong value that the named release gives, and is skipped under any other release.
"""

import math
import subprocess
import sys
from importlib import metadata

import gguf
import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
Type = gguf.GGMLQuantizationType
ONE = [0x00, 0x3C]  # float16


def cuda(values, dtype):
    return torch.tensor(values, dtype=dtype, device="cuda")


@pytest.fixture(scope="module")
def vllm():
    from conformance.backends.vllm import kernels

    try:
        kernels.load()
    except ImportError as error:
        pytest.skip(str(error))
    if kernels.version() != "0.22.1":
        pytest.skip("seen in vLLM 0.22.1")
    return kernels


@pytest.fixture(scope="module")
def quark():
    module = pytest.importorskip("quark.torch.kernel.mx")
    if metadata.version("amd-quark") != "0.13":
        pytest.skip("seen in amd-quark 0.13")
    return module


def test_vllm_iq3_s_codebook_has_15_and_a_half_for_15(vllm):
    blocks = np.array([[*ONE, *range(64)] + [0] * 44], np.uint8)
    expected = gguf.dequantize(blocks, Type.IQ3_S)
    got = vllm.ggml_dequantize(cuda(blocks, torch.uint8), Type.IQ3_S, 1, 256, torch.float32).cpu().numpy()
    wrong = got != expected
    assert (set(expected[wrong]), set(got[wrong])) == ({15.0}, {15.5})


@pytest.mark.parametrize(("activation", "finite"), [(2032.0, True), (2048.0, False)])
def test_vllm_block_sum_overflows(vllm, activation, finite):
    zeros = cuda([ONE + [0x88] * 16], torch.uint8)
    y = vllm.ggml_mul_mat_vec_a8(zeros, cuda([[activation] * 32], torch.float16), Type.Q4_0, 1).item()
    assert y == (0 if finite else -math.inf)


@pytest.mark.parametrize(("beyond", "finite"), [(0x00, True), (0xFF, False)])
def test_vllm_mmq_reads_past_the_weights(vllm, beyond, finite):
    ones = cuda(ONE + [1] * 32 + [beyond] * 4096, torch.uint8)[None, :34]
    y = vllm.ggml_mul_mat_a8(ones, cuda([[127.0] * 32], torch.float16), Type.Q8_0, 1).item()
    assert y == 32 * 127 if finite else math.isnan(y)


def test_vllm_gguf_experts_take_65535_choices(vllm):
    ones, probe = cuda([[ONE + [1] * 32]], torch.uint8), torch.zeros(1, device="cuda")

    def product(tokens):
        x, ids = cuda([[127.0] * 32] * tokens, torch.float16), cuda([[0] * 8] * tokens, torch.int32)
        out = vllm.ggml_moe_a8_vec(x, ones, ids, 8, Type.Q8_0, 1, tokens)
        probe.add_(1)
        return out

    assert (product(8191) == 32 * 127).all()
    with pytest.raises(RuntimeError, match="CUDA error: invalid"):
        product(8192)


def test_vllm_gguf_decoding_counts_weights_in_32_bits(vllm):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB on the GPU")
    probe = torch.zeros(1, device="cuda")

    def decoded(rows, code):
        blocks = cuda((ONE + [code] * 32) * 32, torch.uint8).repeat(rows, 1)
        out = vllm.ggml_dequantize(blocks, Type.Q8_0, rows, 1024, torch.float16)
        probe.add_(1)
        return [bool((out[row] == code).all()) for row in (0, 1, -1)]

    assert decoded(2**21 - 1, 3) == [True, True, True]
    with pytest.raises(RuntimeError, match="CUDA error: invalid"):
        decoded(2**21, 5)
    assert decoded(2**22 + 1, 7) == [True, False, False]


def test_vllm_iq4_nl_writes_past_its_output(vllm):
    blocks = cuda((ONE + [0] * 16) * 8, torch.uint8)[None, :18]
    neighbours = [torch.zeros(128, device="cuda") for _ in range(4096)]
    del neighbours[-8]  # the output takes this one's place
    vllm.ggml_dequantize(blocks, Type.IQ4_NL, 1, 32, torch.float32)
    assert torch.stack(neighbours).count_nonzero() == 128


@pytest.mark.parametrize(("groups", "got"), [(4, 75), (1, math.inf)])
def test_vllm_marlin_overflows_before_a_channels_scale(vllm, groups, got):
    """Every code is 15, every zero point 0 and every scale 2^-10, so no layout matters."""
    x, weight = cuda([[40.0] * 128], torch.float16), cuda([[-1] * 128] * 8, torch.int32)
    scales, zeros = cuda([[2.0**-10] * 64] * groups, torch.float16), cuda([[0] * 8] * groups, torch.int32)
    locks, uint4 = cuda([0] * 1024, torch.int32), 4 << 8 | 1 << 50
    operands = (x, None, weight, None, scales, None, None, zeros, None, None, locks)
    assert (vllm.marlin_gemm(*operands, uint4, 1, 64, 128, True, False, True, False) == got).all()


def test_vllm_quantizers_launch_an_empty_grid(vllm):
    x, probe = torch.empty(0, 256, dtype=torch.float16, device="cuda"), torch.zeros(1, device="cuda")
    q, scale = torch.empty_like(x, dtype=torch.float8_e4m3fn), torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="CUDA error: invalid"):
        vllm.static_scaled_fp8_quant(q, x, scale, None)
        probe.add_(1)


def test_vllm_static_int8_wraps(vllm):
    q = torch.zeros(1, 1, dtype=torch.int8, device="cuda")
    vllm.static_scaled_int8_quant(q, cuda([[-3e9]], torch.float32), cuda([1], torch.float32), cuda([-1], torch.int32))
    assert q.item() == 127


@pytest.mark.parametrize(("row", "got"), [([1, 2], 1 / 255), ([3, 3], 0)])
def test_vllm_asymmetric_range_leaves_zero_out(vllm, row, got):
    q, scale, zero_point = cuda([[0, 0]], torch.int8), cuda([[0]], torch.float32), cuda([[0]], torch.int32)
    vllm.dynamic_scaled_int8_quant(q, cuda([row], torch.float32), scale, zero_point)
    assert scale.item() == pytest.approx(got)


def test_vllm_merge_reads_an_empty_part(vllm):
    ones, out = torch.ones(1, 1, 8, device="cuda"), torch.zeros(1, 1, 8, device="cuda")
    vllm.merge_attn_states(
        out, None, ones, cuda([[0]], torch.float32), ones * math.nan, cuda([[-math.inf]], torch.float32), None
    )
    assert out.isnan().all()


def test_vllm_cache_writer_crashes_on_a_head_of_33(vllm):
    """In a process of its own, since the error ruins the context."""
    code = """if True:
        import torch
        from conformance.backends.vllm import kernels
        k, one = torch.ones(2, 1, 33, dtype=torch.float16, device="cuda"), torch.ones(1, device="cuda")
        caches = [k.new_zeros((1, 16, 1, 33), dtype=torch.uint8) for _ in "kv"]
        kernels.reshape_and_cache_flash(k, k, *caches, torch.tensor([1, 2], device="cuda"), "fp8_e4m3", one, one)
        torch.cuda.synchronize()
    """
    assert "misaligned address" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_vllm_cache_writer_never_returns_with_less_than_a_warp(vllm):
    code = """if True:
        import os, time, torch
        from conformance.backends.vllm import kernels
        k, ones = torch.ones(1, 2, 8, dtype=torch.float16, device="cuda"), torch.ones(2, device="cuda")
        caches = [k.new_zeros((1, 16, 2, 8), dtype=torch.uint8) for _ in "kv"]
        kernels.reshape_and_cache_flash(k, k, *caches, torch.tensor([0], device="cuda"), "fp8_e4m3", ones, ones)
        time.sleep(2)
        os._exit(0 if torch.cuda.current_stream().query() else 7)
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 7


@pytest.mark.parametrize(("lowered", "got"), [(0, 2), (4, 0)])
def test_vllm_router_passes_over_scores_under_minus_one(vllm, lowered, got):
    """Expert 2 has the greatest bias, however far all are lowered."""
    weights, ids, bias = cuda([[0]], torch.float32), cuda([[9]], torch.int32), cuda([0, 1, 2], torch.float32) - lowered
    vllm.topk_sigmoid(weights, ids, ids.clone(), cuda([[0, 0, 0]], torch.float32), False, bias)
    assert ids.item() == got


@pytest.mark.parametrize(("groups", "is_right"), [(8, True), (9, False)])
def test_vllm_grouped_router_sees_eight_groups(vllm, groups, is_right):
    bias = torch.arange(2 * groups, dtype=torch.float32, device="cuda")
    _, ids = vllm.grouped_topk(torch.zeros_like(bias)[None], groups, 1, 1, False, 1.0, bias, 1)
    assert ids.item() == 15 and (ids.item() == 2 * groups - 1) == is_right


def test_vllm_int8_groups_truncate(vllm):
    x = cuda([[127, 0.9, -0.9, 1.75] + [0] * 124], torch.float16)
    q = torch.empty_like(x, dtype=torch.int8)
    vllm.per_token_group_quant_int8(x, q, cuda([[0]], torch.float32), 128, 1e-10, -128.0, 127.0)
    assert q[0, :4].tolist() == [127, 0, 0, 1]


def test_vllm_masked_silu_rounds_its_logarithm(vllm):
    x, scale = cuda([[[16] * 128 + [14.125 / 16] * 128]], torch.bfloat16), cuda([[[0]]], torch.float32)
    q = torch.empty_like(x[..., :128], dtype=torch.float8_e4m3fn)
    vllm.persistent_masked_m_silu_mul_quant(x, cuda([1], torch.int32), q, scale, True)
    assert (scale.item(), q[0, 0, 0].item()) == (2.0**-5, 448)


@pytest.mark.parametrize(("groups", "is_written"), [(512, True), (513, False)])
def test_vllm_norm_writes_no_scale_with_more_groups_than_threads(vllm, groups, is_written):
    x, scale = cuda([[1] * 64 * groups], torch.bfloat16), cuda([[-1] * groups], torch.float32)
    q = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    vllm.rms_norm_per_block_quant(q, x, x[0], scale, 1e-6, None, None, 64, False)
    assert (scale > 0).all() if is_written else (scale == -1).all()


@pytest.mark.parametrize(("scale", "is_dropped"), [(2.0**-6, False), (2.0**-7, True)])
def test_vllm_marlin_drops_subnormal_nvfp4_scales(vllm, scale, is_dropped):
    from conformance.backends.vllm import sources

    name = "nvfp4_marlin_process_scales"
    process = getattr(sources._functions("model_executor/layers/quantization/utils/marlin_utils_fp4.py", name), name)
    codes, _ = process(cuda([[scale] * 4], torch.float16), scale_factor=1.0)
    assert bool((codes.view(torch.uint8) == 0).all()) == is_dropped


@pytest.mark.parametrize(("context", "got"), [(0, 0), (1, 63 / 64)])
def test_vllm_flash_mla_masks_two_pages(vllm, context, got):
    """All logits are 0, and only key 0 has a value of 0. Four sequences of 16 heads leave none of them split."""
    from conformance.backends.vllm import sources

    q, cache = torch.zeros(4, 128, 16, 576, device="cuda"), torch.ones(3, 64, 1, 576, device="cuda")
    cache[0, 0], one = 0, cuda([1], torch.float32)
    lengths, table = cuda([128 + context] * 4, torch.int32), cuda([[0, 1, 2]] * 4, torch.int32)
    schedule = sources.flash_mla_fp8.get_mla_decoding_metadata_dense_fp8(lengths, 128 * 16, 1)
    operands = (q.to(torch.float8_e4m3fn), cache.to(torch.float8_e4m3fn), 512, lengths, table, 1.0, True)
    out, _ = sources.flash_mla_fp8.fwd_kvcache_mla_fp8(*operands, *schedule, one, one)
    assert out[0, 0, 0, 0].item() == got  # with a context of one key, 1 / 2 is right


@pytest.mark.parametrize(("page", "got"), [(58254, 1), (58255, 2)])
def test_vllm_triton_mla_offsets_are_32_bits(vllm, page, got):
    """One key, in a cache of ones. The 2 GiB before the cache hold twos."""
    from conformance.backends.vllm import sources

    memory = cuda([2], torch.float8_e4m3fn).view(torch.uint8).repeat(2**31 + 58256 * 64 * 576)
    memory[2**31 :] = cuda([1], torch.float8_e4m3fn).view(torch.uint8)
    keys = memory[2**31 :].view(torch.float8_e4m3fn).view(-1, 64, 1, 576)
    q, out = (torch.zeros(1, 2, size, dtype=torch.float16, device="cuda") for size in (576, 512))
    lse, parts = torch.zeros(1, 2, device="cuda"), torch.zeros(1, 2, 1, 513, device="cuda")
    batch = cuda([[page]], torch.int32), cuda([1], torch.int32)
    sources.decode_attention.decode_attention_fwd(
        q, keys, keys[..., :512], out, lse, *batch, parts, 1, 1.0, page_size=64, is_mla=True
    )
    assert (out == got).all()


@pytest.mark.parametrize(("weigh", "got"), [(False, 1), (True, 2.0**7)])
def test_vllm_marlin_scales_an_experts_bias(vllm, weigh, got):
    """Weights of zero, a bias of 1 and a routing weight of 1. A global scale of 1 is passed as 2^7."""
    x, weight = cuda([[1] * 128], torch.float16), cuda([[[0] * 128] * 8], torch.int32)
    bias, scales = cuda([[1] * 64], torch.float16), cuda([[[1] * 64] * 8], torch.float8_e4m3fn)
    layer = (weight, bias, scales, None, cuda([2.0**7], torch.float32), None, None, None, cuda([0] * 1024, torch.int32))
    tables = (cuda(each, torch.int32) for each in ([0] + [1] * 7, [0], [8]))
    routing, e2m1 = (*tables, cuda([[1]], torch.float32), 8, 1, weigh), 2 | 1 << 8 | 1 << 16 | 1 << 49
    y = vllm.moe_wna16_marlin_gemm(x, None, *layer, *routing, e2m1, 1, 64, 128, True, False, True, False, -1, -1, -1)
    assert (y == got).all()


@pytest.mark.parametrize(("sink", "got"), [(64, 64), (96, math.inf)])
def test_vllm_flash_attention_overflows_on_a_high_sink(vllm, sink, got):
    from conformance.backends.vllm.attention import FLASH_OPTIONS

    zeros, ends = torch.zeros(1, 1, 64, dtype=torch.bfloat16, device="cuda"), cuda([0, 1], torch.int32)
    batch = {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "max_seqlen_q": 1, "max_seqlen_k": 1}
    options = FLASH_OPTIONS | batch | {"softmax_scale": 1.0, "s_aux": cuda([sink], torch.bfloat16)}
    assert vllm.fwd(zeros, zeros, zeros, **options)[1].item() == pytest.approx(got)


@pytest.mark.skipif(not torch.__version__.startswith("2.11"), reason="seen in torch 2.11")
def test_cudnn_attention_lets_a_masked_key_through():
    q, k, v = (torch.zeros(1, 1, 2, 64, dtype=torch.bfloat16, device="cuda") for _ in "qkv")
    q[..., 0], k[0, 0, 1, 0], v[0, 0, 1] = 256, 512, 1
    mask = cuda([[True, False], [True, True]], torch.bool)
    got = {}
    for kernel in (SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(kernel):
            got[kernel] = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=1.0)[0, 0, 0, 0].item()
    assert list(got.values()) == [1, 0]


@pytest.mark.parametrize("amax", [0.0, 2.0**-23, 57344.0])
def test_quark_qdq_gives_nan_at_the_ends_of_float16(quark, amax):
    assert quark.qdq_mxfp4_hip(cuda([[amax] + [0] * 63], torch.float16))[0, :32].isnan().any()


@pytest.mark.parametrize(
    ("code", "dtype", "got"),
    [(127 + 16, torch.float16, 16384), (255, torch.float16, 16384), (255, torch.bfloat16, math.inf)],
)
def test_quark_dq_clamps_the_scale(quark, code, dtype, got):
    halves = cuda([[0x11] * 256], torch.uint8)
    assert quark.dq_mxfp4_hip(halves, cuda([[code] * 16], torch.uint8), dtype)[0, 0].item() == got


class TestVllmTritonAttention:
    @pytest.fixture
    def sources(self, vllm):
        from conformance.backends.vllm import sources

        try:
            return sources.cache_writers, sources.unified_attention
        except ImportError as error:
            pytest.skip(str(error))

    def test_the_int8_cache_writer_truncates(self, sources):
        x = cuda([[[127, 0.9, -0.9, 1.75]]], torch.float16)
        caches, scales = (
            cuda([0] * 128, torch.int8).view(2, 1, 16, 1, 4),
            cuda([0] * 32, torch.float32).view(2, 1, 16, 1),
        )
        sources[0].triton_reshape_and_cache_flash_per_token_head_quant(x, x, *caches, *scales, cuda([0], torch.int64))
        assert caches[0, 0, 0, 0].tolist() == [127, 0, 0, 1]  # 127, 1, -1 and 2 are right

    @pytest.mark.parametrize(("logit", "is_nan"), [(2500, False), (2700, True)])
    def test_the_soft_cap_overflows(self, sources, logit, is_nan):
        """One key, whose value of ones is the right answer."""
        q, cache = cuda([[[1] * 32]], torch.float16), cuda([[[[1] * 32]] * 16], torch.float16)
        out, (ends, lengths, table) = torch.empty_like(q), (cuda(each, torch.int32) for each in ([0, 1], [1], [[0]]))
        batch = (ends, 1, lengths, 1, logit / 32, True, (-1, -1), table)
        sources[1].unified_attention(q, cache, cache, out, *batch, 30.0, None, None, None)
        assert (out.isnan() if is_nan else out == 1).all()
