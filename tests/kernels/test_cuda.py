"""What the suites do not ask of the CUDA kernels: streams, graphs, deferred stores, and indices on the device."""

import pytest
import torch
from conformance_kernels import scaled_mm

from .kernel_calls import bits, call, valid_calls

pytestmark = pytest.mark.skipif(not torch.cuda.is_available() or bool(torch.version.hip), reason="needs an NVIDIA GPU")
CALLS = valid_calls()


def on_gpu(op):
    return {name: value.cuda() if torch.is_tensor(value) else value for name, value in CALLS[op].items()}


@pytest.mark.parametrize("op", CALLS)
def test_a_captured_graph_gives_the_same_bits(op):
    arguments, graph = on_gpu(op), torch.cuda.CUDAGraph()
    expected = bits(call(op, arguments))
    # Capture is on a side stream, so a launch on any other is an error or is missing from the replay.
    with torch.cuda.graph(graph):
        result = call(op, arguments)
    (result[0] if isinstance(result, tuple) else result).view(torch.uint8).fill_(0xFF)
    graph.replay()
    assert bits(result) == expected


def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="scale is on cpu, but q is on cuda"):
        call("fp8_dequant", on_gpu("fp8_dequant"), scale=CALLS["fp8_dequant"]["scale"])


@pytest.mark.parametrize("op", ["awq_expert_matmul", "awq_moe"])
@pytest.mark.parametrize("stray", [2, -2, 2**31 - 1])
def test_an_expert_that_does_not_exist_contributes_nothing(op, stray):
    arguments = on_gpu(op)
    ids = torch.where(arguments["topk_ids"] < 0, stray, arguments["topk_ids"])
    assert bits(call(op, arguments, topk_ids=ids)) == bits(call(op, arguments))


@pytest.mark.parametrize("last", [2**31 - 1, -(2**31), 0])
def test_a_wrong_offset_spares_the_other_sequences(last):
    arguments, offsets = on_gpu("mla_prefill"), torch.tensor([0, 2, last], dtype=torch.int32).cuda()
    out, _ = call("mla_prefill", arguments, cu_seqlens=offsets, cu_seqlens_k=offsets)
    assert bits(out[:2]) == bits(call("mla_prefill", arguments)[0][:2])


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("format", ["int8", "e4m3fn"])
@pytest.mark.parametrize("k", [48, 1296, 3088])
def test_blocks_that_take_several_tiles_store_each(format, out_dtype, k):
    """K decides where a tile's second half is stored: after the next tile's loop, or in it by some warps or all."""
    generator = torch.Generator("cuda").manual_seed(k)
    a, b = (torch.randint(-1, 2, (rows, k), generator=generator, device="cuda").float() for rows in (3331, 3464))
    a_scale, b_scale = (2.0 ** (torch.arange(len(x), device="cuda")[:, None] % 3) for x in (a, b))
    codes = torch.int8 if format == "int8" else torch.float8_e4m3fn
    out = scaled_mm(a.to(codes), b.to(codes), a_scale, b_scale, format, "token", out_dtype)
    assert torch.equal(out, ((a * a_scale) @ (b * b_scale).T).to(out_dtype))
