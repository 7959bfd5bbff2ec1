"""The nine core ops in PyTorch, in float64. torch's casts from float64 round twice, so this is never the judge."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from conformance.references.gguf import decode

# Exponent bits, mantissa bits and greatest value.
_MX = {
    "mxfp4": (2, 1, 6.0),
    "mxfp6_e2m3": (2, 3, 7.5),
    "mxfp6_e3m2": (3, 2, 28.0),
    "mxfp8_e4m3": (4, 3, 448.0),
    "mxfp8_e5m2": (5, 2, 57344.0),
}
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
_QUERY_ROWS = 512


def fp8_quant(
    x: Tensor,
    format: str,
    granularity: str,
    scale: Tensor | None = None,
    group_size: int | None = None,
    scale_ub: float | None = None,
    pad_rows_to: int | None = None,
) -> tuple[Tensor, Tensor]:
    dtype, (m, k), wide = getattr(torch, f"float8_{format}"), x.shape, x.double()
    greatest, rows, size = torch.finfo(dtype).max, max(m, pad_rows_to or 0), group_size or k
    height = {"tensor": max(m, 1), "block": size}.get(granularity, 1)
    owner = (torch.arange(m)[:, None] // height) * math.ceil(k / size) + torch.arange(k) // size
    if scale is None:
        scale_rows = {"tensor": 1, "block": math.ceil(m / size)}.get(granularity, rows)
        amax = wide.new_zeros(scale_rows * math.ceil(k / size))
        amax.scatter_reduce_(0, owner.flatten(), wide.abs().flatten(), "amax")
        scale = (amax.clamp(max=scale_ub or math.inf) / greatest).float().view(scale_rows, math.ceil(k / size))
    divisor = scale.double().flatten()[owner]
    q = wide.new_zeros((rows, k))
    q[:m] = torch.where(divisor == 0, 0.0, wide / divisor)
    return q.clamp(-greatest, greatest).to(dtype), scale


def _mx_values(format: str) -> Tensor:
    """The value of each code."""
    exponent_bits, mantissa_bits, _ = _MX[format]
    if format.startswith("mxfp8"):
        dtype = torch.float8_e4m3fn if exponent_bits == 4 else torch.float8_e5m2
        return torch.arange(256).byte().view(dtype).double()
    codes = torch.arange(1 << (exponent_bits + mantissa_bits))
    exponent, fraction = codes >> mantissa_bits, codes.double() / 2**mantissa_bits % 1
    magnitudes = (fraction + (exponent > 0)) * 2.0 ** (exponent.clamp(min=1) + 1 - 2 ** (exponent_bits - 1))
    return torch.cat([magnitudes, -magnitudes])


def _regrouped(words: Tensor, bits: int, new_bits: int) -> Tensor:
    """Rows of `bits`-wide words, cut into `new_bits`-wide ones."""
    stream = (words.byte()[..., None] >> torch.arange(bits).byte()) & 1
    stream = stream.reshape(len(words), words.shape[1] * bits // new_bits, new_bits)
    return (stream << torch.arange(new_bits).byte()).sum(-1, dtype=torch.uint8)


def mx_quant(x: Tensor, format: str, scale_rule: str) -> tuple[Tensor, Tensor]:
    exponent_bits, mantissa_bits, greatest = _MX[format]
    blocks = x.double().reshape(len(x), x.shape[1] // 32, 32)
    amax, emax = blocks.abs().amax(-1), math.floor(math.log2(greatest))
    if scale_rule == "even":
        step = 2.0 ** (amax.log2().floor() - mantissa_bits)
        amax = torch.where(amax == 0, 0.0, (amax / step).round() * step)
    if scale_rule == "rceil":
        exponent = (amax / greatest).log2().ceil()
    else:
        exponent = (amax.log2().ceil() if scale_rule == "ceil" else amax.log2().floor()) - emax
    exponent = torch.where(blocks.isfinite().all(-1), exponent.clamp(-127, 127), 128)
    scaled = (blocks / 2.0 ** exponent[..., None]).flatten(1)

    values = _mx_values(format)
    ladder = values[: len(values) // 2]
    ladder = ladder[ladder <= greatest]
    midpoints = (ladder[1:] + ladder[:-1]) / 2
    below, above = (torch.bucketize(scaled.abs().contiguous(), midpoints, right=right) for right in (False, True))
    codes = torch.where(below % 2 == 0, below, above) + scaled.signbit() * (len(values) // 2)
    return _regrouped(codes, 1 + exponent_bits + mantissa_bits, 8), (exponent + 127).byte()


def mx_dequant(packed: Tensor, scale: Tensor, format: str, out_dtype: torch.dtype) -> Tensor:
    elements = _mx_values(format)[_regrouped(packed, 8, 1 + _MX[format][0] + _MX[format][1]).int()]
    powers = torch.where(scale == 255, math.nan, 2.0 ** (scale.double() - 127))
    return (elements * powers.repeat_interleave(32, dim=1)).to(out_dtype)


def mx_qdq(x: Tensor, format: str, scale_rule: str) -> Tensor:
    return mx_dequant(*mx_quant(x, format, scale_rule), format, x.dtype)


def gguf_dequant(blocks: Tensor, qtype: str, out_dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(decode(blocks.numpy(), qtype)).to(out_dtype)


def gguf_matmul(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    return (x.double() @ gguf_dequant(blocks, qtype, torch.float64).T).to(x.dtype)


def gguf_matvec(x: Tensor, blocks: Tensor, qtype: str) -> Tensor:
    return gguf_matmul(x, blocks, qtype)


def _awq_layer(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    q, zero = (torch.stack([w >> 4 * place & 15 for place in _AWQ_NIBBLES], -1).flatten(1) for w in (weight, zeros))
    group = torch.arange(len(weight)) // (len(weight) // len(scales))
    return x @ ((q - zero[group]) * scales.double()[group])


def awq_moe(
    x: Tensor,
    w13: Tensor,
    w13_scales: Tensor,
    w13_zeros: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    w2_zeros: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
) -> Tensor:
    y = torch.zeros(x.shape, dtype=torch.float64)
    for expert, e in enumerate(range(len(w13)) if expert_map is None else expert_map.tolist()):
        chosen = topk_ids == expert
        tokens = chosen.any(1)
        if e >= 0 and tokens.any():
            gate, up = _awq_layer(x[tokens].double(), w13[e], w13_scales[e], w13_zeros[e]).chunk(2, dim=1)
            share = torch.where(chosen, topk_weights.double(), 0.0).sum(1, keepdim=True)[tokens]
            y[tokens] += share * _awq_layer(gate * gate.sigmoid() * up, w2[e], w2_scales[e], w2_zeros[e])
    return y.to(x.dtype)


def mla_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    softmax_scale: float,
    out_dtype: torch.dtype,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    cu_seqlens_k: Tensor | None = None,
    return_lse: bool | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    out, lse = torch.zeros((*q.shape[:2], v.shape[2]), dtype=out_dtype), torch.zeros(q.shape[:2])
    key_ends = (cu_seqlens if cu_seqlens_k is None else cu_seqlens_k).tolist()
    for (first, end), (first_key, key_end) in zip(pairwise(cu_seqlens.tolist()), pairwise(key_ends), strict=True):
        for head in range(q.shape[1]):
            keys = k[first_key:key_end, head].double() * (k_scale or 1.0)
            values = v[first_key:key_end, head].double() * (v_scale or 1.0)
            for start in range(first, end, _QUERY_ROWS):
                stop = min(start + _QUERY_ROWS, end)
                logits = softmax_scale * (q[start:stop, head].double() * (q_scale or 1.0)) @ keys.T
                future = torch.arange(-len(keys), 0) > torch.arange(start - end, stop - end)[:, None]
                logits.masked_fill_(future, -math.inf)
                out[start:stop, head], lse[start:stop, head] = logits.softmax(-1) @ values, logits.logsumexp(-1)
    return (out, lse) if return_lse else out
