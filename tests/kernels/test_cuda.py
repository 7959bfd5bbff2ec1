"""What the suites do not ask of the CUDA kernels: streams, graphs, deferred stores, and indices on the device."""

import itertools

import pytest
import torch
from conformance_kernels import gguf_matmul, scaled_mm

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


@pytest.mark.parametrize(("format", "granularity"), [("int8", "token"), ("e4m3fn", "token"), ("e4m3fn", "block")])
@pytest.mark.parametrize("m", [1, 17, 33, 70, 130, 200, 520, 1000])
def test_every_choice_of_tiles_is_exact(format, granularity, m):
    """The shapes lead to each width and split, and to last tiles that overlap the one before."""
    generator = torch.Generator("cuda").manual_seed(m)
    codes = torch.int8 if format == "int8" else torch.float8_e4m3fn
    for n, k in itertools.product((100, 584, 2048, 4096, 6144, 7168, 10240, 24576), (400, 3600)):
        a, b = (torch.randint(-1, 2, (rows, k), generator=generator, device="cuda").float() for rows in (m, n))
        rows, columns = (128, 128) if granularity == "block" else (1, k)
        shapes = ((count, -(-k // columns)) for count in (m, -(-n // rows)))
        a_scale, b_scale = (2.0 ** torch.randint(3, shape, generator=generator, device="cuda") for shape in shapes)
        out = scaled_mm(a.to(codes), b.to(codes), a_scale, b_scale, format, granularity, torch.float16)
        a_all, b_all = (scale.repeat_interleave(columns, 1)[:, :k] for scale in (a_scale, b_scale))
        assert torch.equal(out, ((a * a_all) @ (b * b_all.repeat_interleave(rows, 0)[:n]).T).half()), (n, k)


@pytest.mark.parametrize(("scale", "activation"), [(2.0**15, 2.0**-14), (2.0**-24, 2.0**14)])
def test_a_row_of_gguf_weights_outside_float16_is_scaled_into_it(scale, activation):
    scales = torch.full((40, 16, 1), 2.0**-4, dtype=torch.float16).index_fill(0, torch.tensor([9]), scale)
    codes = torch.randint(-127, 128, (40, 16, 32), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    blocks = torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], 2).flatten(1)
    x = torch.eye(512)[::37] * activation
    out = gguf_matmul(x.half().cuda(), blocks.cuda(), "Q8_0")
    assert torch.equal(out.cpu(), (x @ (scales.float() * codes).flatten(1).T).half())
