"""A small valid call of every kernel, with sizes that fill no vector or tile."""

import conformance_kernels as kernels
import torch


def _words(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def _layer(prefix, k, n, *experts):
    return {
        prefix.rstrip("_") or "weight": _words(*experts, k, n // 8),
        f"{prefix}scales": (torch.rand(*experts, k // 8, n) / 8).half(),
        f"{prefix}zeros": _words(*experts, k // 8, n // 8),
    }


def q8_0(n, k):
    codes = torch.randint(-127, 128, (n, k // 32, 32), dtype=torch.int8).view(torch.uint8)
    return torch.cat([torch.rand(n, k // 32, 1).half().view(torch.uint8), codes], dim=2).flatten(1)


def valid_calls():
    """The keyword arguments of each op."""
    torch.manual_seed(0)
    x, odd, half = torch.randn(3, 96), torch.randn(3, 37), torch.randn(3, 24).half()
    q, scale = kernels.fp8_quant(odd, granularity="token")
    fp8, to_half = {"format": "e4m3fn", "granularity": "token"}, {"out_dtype": torch.float16}
    int4 = dict(zip(("packed", "scale", "zero_point"), kernels.int4_quant(x, "uint4", 6), strict=True))
    mx, mx_scale = kernels.mx_quant(x, "mxfp6_e2m3")
    nv, nv_scale = kernels.nvfp4_quant(x[:, :48].contiguous(), torch.ones(1, 1))
    ids = torch.tensor([[0, 1], [1, -1], [1, 0]], dtype=torch.int32)
    offsets = torch.tensor([0, 2, 5], dtype=torch.int32)
    return {
        "fp8_quant": {"x": odd, "scale": scale, **fp8},
        "fp8_dequant": {"q": q, "scale": scale, **fp8, **to_half},
        "fp8_to_fnuz": {"q": q, "scale": scale},
        "kv_cache_quant": {
            **{name: torch.randn(3, 2, 5) for name in ("k", "v")},
            **{name: torch.ones(2) for name in ("k_scale", "v_scale")},
            "slot_mapping": torch.tensor([3, -1, 15]),
            "slots": 16,
            "granularity": "head",
        },
        "scaled_mm": {"a": q, "b": q, "a_scale": scale, "b_scale": scale, "bias": half[0, :3], **fp8, **to_half},
        "fp8_weight_matmul": {"x": odd, "weight": q, "scale": scale, **fp8, "granularity": "channel"},
        "int8_quant": {
            "x": odd,
            "granularity": "token",
            "scheme": "asymmetric",
            "scale": scale,
            "zero_point": torch.ones(3, 1, dtype=torch.int32),
        },
        "int4_quant": {"x": x, "format": "uint4", "group_size": 6},
        "int4_dequant": {**int4, "format": "uint4", "group_size": 6, **to_half},
        "mx_quant": {"x": x, "format": "mxfp6_e2m3"},
        "mx_dequant": {"packed": mx, "scale": mx_scale, "format": "mxfp6_e2m3", **to_half},
        "mx_qdq": {"x": x, "format": "mxfp4"},
        "mx_matmul": {
            "a": mx,
            "a_scale": mx_scale,
            "b": mx,
            "b_scale": mx_scale,
            "a_format": "mxfp6_e2m3",
            "b_format": "mxfp6_e3m2",
            **to_half,
        },
        "nvfp4_quant": {"x": x[:, :48].contiguous(), "global_scale": torch.ones(1, 1)},
        "nvfp4_dequant": {"packed": nv, "scale": nv_scale, "global_scale": torch.ones(1, 1), **to_half},
        "gguf_dequant": {"blocks": q8_0(5, 96), "qtype": "Q8_0", **to_half},
        "gguf_matvec": {"x": torch.randn(1, 256), "blocks": q8_0(5, 256), "qtype": "Q8_0"},
        "gguf_matmul": {"x": torch.randn(7, 96), "blocks": q8_0(5, 96), "qtype": "Q8_0"},
        "awq_dequant": {**_layer("", 24, 40), "group_size": 8},
        "awq_matmul": {"x": half, **_layer("", 24, 128), "group_size": 8},
        "awq_expert_matmul": {"x": half, **_layer("", 24, 40, 2), "topk_ids": ids, "group_size": 8},
        "awq_moe": {
            "x": half,
            **_layer("w13_", 24, 80, 2),
            **_layer("w2_", 40, 24, 2),
            "topk_weights": torch.rand(3, 2),
            "topk_ids": ids,
            "group_size": 8,
        },
        "moe_topk": {"x": odd, "topk": 3},
        "mla_prefill": {
            **{name: torch.randn(5, 2, size).half() for name, size in (("q", 192), ("k", 192), ("v", 128))},
            "cu_seqlens": offsets,
            "cu_seqlens_k": offsets,
            "softmax_scale": 0.1,
            "return_lse": True,
            **to_half,
        },
        "attention_merge": {
            **{name: torch.randn(3, 2, 13) for name in ("out_a", "out_b")},
            **{name: torch.randn(3, 2) for name in ("lse_a", "lse_b")},
        },
    }


def call(op, arguments, **changes):
    return getattr(kernels, op)(**{**arguments, **changes})


def bits(result):
    """The bytes of every output."""
    return [part.cpu().view(torch.uint8).tolist() for part in (result if isinstance(result, tuple) else (result,))]
