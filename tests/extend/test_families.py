"""The families, on formats and sizes that no shipped op has."""

import pytest
import torch

from conformance import Backend, implements
from conformance import extend as ext
from conformance.formats.numbers import E4M3FN, INT8, UINT4

NF2 = ext.Codebook("nf2", (-1.0, -0.3, 0.25, 1.0))


def op_of(family, signature, name="tried", **attributes):
    return type("Tried", (family,), {"name": name, "signature": type("Tried", (signature,), attributes)})()


def backend_of(op, kernel):
    return type("Tried", (Backend,), {"kernel": staticmethod(implements(op.name)(lambda **given: kernel(**given)))})


def unpacked(packed, bits):
    return (packed[..., None] >> torch.arange(0, 8, bits)).flatten(-2) & (1 << bits) - 1


def messages(results):
    return {result.message for result in results}


@pytest.mark.parametrize("element", [INT8, E4M3FN], ids=lambda element: element.name)
def test_a_mixture_of_experts_takes_weights_by_channel(register, outcomes, element):
    def moe(x, w13, w13_scale, w2, w2_scale, topk_weights, topk_ids, swap=False, **_):
        first, second = ((w.float() * scale)[topk_ids.long()] for w, scale in ((w13, w13_scale), (w2, w2_scale)))
        gate, up = torch.einsum("mk,mtnk->mtn", x.float(), first).chunk(2, -1)[:: -1 if swap else 1]
        return torch.einsum("mtn,mtkn,mt->mk", torch.nn.functional.silu(gate) * up, second, topk_weights).to(x.dtype)

    register(op := op_of(ext.Moe, ext.MoeSignature, block_format=ext.BlockFormat("by_channel", element, (1, None))))
    sizes = {"dtype": "bfloat16", "m": 9, "n": 48, "k": 40, "experts": 3}
    assert messages(outcomes(backend_of(op, moe), op, **sizes)) == {""}
    (swapped,) = outcomes(backend_of(op, lambda **given: moe(**given, swap=True)), op, ["wide"], **sizes)
    assert swapped.message.startswith("swaps gate and up")


def test_attention_takes_its_head_sizes_from_its_tensors(register, outcomes):
    def attention(q, k, v, softmax_scale, out_dtype, **_):
        heads_first = (part.double().transpose(0, 1) for part in (q, k, v))
        result = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, scale=softmax_scale)
        return result.transpose(0, 1).to(out_dtype)

    register(op := op_of(ext.Prefill, ext.PrefillSignature, qk_size=ext.axis(64), v_size=ext.axis(64)))
    sizes = {"qk_size": 80, "v_size": 48, "lengths": [70]}
    assert messages(outcomes(backend_of(op, attention), op, **sizes)) == {""}
    unscaled = backend_of(op, lambda **given: attention(**given | {"softmax_scale": 48**-0.5}))
    assert outcomes(unscaled, op, ["normal"], **sizes)[0].message.startswith("uses a softmax scale of 1/sqrt(48)")


def test_a_weight_only_product_takes_float_offsets(register, outcomes):
    def product(x, weight, scale, offset):
        per_weight = [part.float().repeat_interleave(32, 1) for part in (scale, offset)]
        return (x.float() @ (unpacked(weight, 4) * per_weight[0] + per_weight[1]).T).to(x.dtype)

    fmt = ext.BlockFormat("affine4", UINT4, (1, 32), "float16", ext.BYTES, offset=True)
    register(op := op_of(ext.WeightMatmul, ext.WeightMatmulSignature, block_format=fmt))
    assert messages(outcomes(backend_of(op, product), op)) == {""}
    dropped = backend_of(op, lambda offset, **given: product(**given, offset=0 * offset))
    assert outcomes(dropped, op, ["normal"])[0].status == "failed"


def test_a_decoder_and_a_quantizer_take_a_codebook(register, outcomes):
    levels, fmt = torch.tensor(NF2.values, dtype=torch.float64), ext.BlockFormat("nf2", NF2, (1, 16), packing=ext.BYTES)

    def decode(packed, scale, out_dtype):
        return (levels[unpacked(packed, 2)] * scale.repeat_interleave(16, 1)).to(out_dtype)

    def quantize(x, nearest=torch.argmin):
        scale = x.float().abs().unflatten(1, (-1, 16)).amax(2)
        codes = nearest(((x.double() / scale.repeat_interleave(16, 1))[..., None] - levels).abs(), 2)
        return (codes.unflatten(1, (-1, 4)) << torch.arange(0, 8, 2)).sum(2).byte(), scale

    decoder = op_of(ext.Dequantize, ext.DequantizeSignature, "decoder", block_format=fmt)
    register(decoder, quantizer := op_of(ext.Quantize, ext.QuantizeSignature, block_format=fmt))
    assert messages(outcomes(backend_of(decoder, decode), decoder)) == {""}
    assert messages(outcomes(backend_of(quantizer, quantize), quantizer, ["normal", "outliers", "peaks"])) == {""}
    farthest = backend_of(quantizer, lambda x: quantize(x, torch.argmax))
    assert outcomes(farthest, quantizer, ["normal"])[0].status == "failed"


class Accumulate(ext.Op):
    """`total += x`, in place."""

    name = "accumulate"
    patterns = {
        "normal": ext.Pattern(
            lambda p, rng: {name: rng.standard_normal((p.m, 8), "float32") for name in ("total", "x")}
        )
    }

    class signature(ext.Signature):
        m: int = ext.axis(5)
        in_place = ("total",)

        def inputs(self):
            return dict.fromkeys(("total", "x"), ext.Tensor("float32", "m", 8))

    def expect(self, problem, numerics):
        exact = ext.Estimate(problem.values("total") + problem.values("x"))
        return ext.Expected("total", ("row", "column"), exact, ext.float_format("float32"))


def overrun(total, x):
    total += x
    total.as_strided((1,), (1,), total.storage_offset() + 8).zero_()


@pytest.mark.parametrize(
    ("kernel", "layout", "says"),
    [
        (lambda total, x: total.add_(x).sum().item() and None, None, ""),
        (lambda total, x: total.add_(x).sum().item() and None, "sliced", ""),
        (lambda total, x: None, None, "elements of total are wrong"),
        (lambda total, x: total.copy_(x.add_(total)).sum().item() and None, None, "changed its input x"),
        (overrun, "sliced", "wrote outside its input total"),
    ],
)
def test_an_argument_that_is_written_in_place_is_judged_as_an_output(register, outcomes, kernel, layout, says):
    register(op := Accumulate())
    (outcome,) = outcomes(backend_of(op, kernel), op, layout=layout)
    assert says in outcome.message and outcome.passed == (not says)
