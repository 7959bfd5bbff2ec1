"""Bad arguments raise errors that name them, and bad indices stay inside the tensors."""

import conformance_kernels as kernels
import pytest
import torch

from conformance.executors.discovery import find_backend
from conformance.executors.inspection import inspect_backend

from .kernel_calls import bits, call, valid_calls

CALLS = valid_calls()
TENSORS = [(op, name) for op, given in CALLS.items() for name, value in given.items() if torch.is_tensor(value)]
STRINGS = [(op, name) for op, given in CALLS.items() for name, value in given.items() if isinstance(value, str)]
# Tensors whose last axis may have any length.
ANY_WIDTH = {
    *((op, "x") for op in ("fp8_quant", "int8_quant", "moe_topk")),
    *((op, "q") for op in ("fp8_dequant", "fp8_to_fnuz")),
    ("awq_expert_matmul", "topk_ids"),
}


def test_every_op_that_native_claims_has_a_function():
    assert set(CALLS) == {method.op for method in inspect_backend(find_backend("native"), "native").methods}
    assert set(CALLS) < set(kernels.__all__)


@pytest.mark.parametrize(("op", "name"), TENSORS)
def test_a_wrong_tensor_is_refused_by_name(op, name):
    tensor = CALLS[op][name]
    wrong = [
        (TypeError, "must be a torch tensor", tensor.view(torch.uint8).numpy()),
        (TypeError, "not float64", torch.zeros(tensor.shape, dtype=torch.float64)),
        (ValueError, "must have the shape", tensor[None]),
        (ValueError, "is on meta", tensor.to("meta")),
    ]
    if tensor.numel() > 1:
        wrong.append((ValueError, "must be contiguous", tensor.new_empty((*tensor.shape, 2))[..., 0]))
    for kind, reason, value in wrong:
        with pytest.raises(kind, match=rf"^{op}: {name} .*{reason}"):
            call(op, CALLS[op], **{name: value})


@pytest.mark.parametrize(("op", "name"), [pair for pair in TENSORS if pair not in ANY_WIDTH])
def test_a_tensor_one_column_short_is_refused(op, name):
    with pytest.raises(ValueError, match=f"^{op}: "):
        call(op, CALLS[op], **{name: CALLS[op][name][..., :-1].contiguous()})


@pytest.mark.parametrize(("op", "name"), STRINGS)
def test_an_unknown_name_lists_the_choices(op, name):
    with pytest.raises(ValueError, match=rf"{name} must be one of .*{CALLS[op][name]}.*, not 'fp9'"):
        call(op, CALLS[op], **{name: "fp9"})


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("fp8_quant", {"granularity": "group"}, "group_size must be a whole number"),
        ("fp8_quant", {"group_size": 32}, "group_size goes with"),
        ("fp8_quant", {"scale_ub": 1.0}, "cannot go with a static one"),
        ("fp8_quant", {"scale": None, "scale_ub": 0.0}, "scale_ub must be positive"),
        ("fp8_quant", {"x": torch.zeros(3, 0)}, "K must be at least 1"),
        ("scaled_mm", {"native_fp8": True}, "compute capability 8.9"),
        ("scaled_mm", {"a_zero": torch.zeros(3, 1, dtype=torch.int32)}, "a_zero goes only with int8"),
        ("int8_quant", {"zero_point": None}, "zero_point goes with"),
        ("int4_quant", {"group_size": 3}, "group_size must be a multiple of 2"),
        ("int4_dequant", {"format": "int4"}, "zero_point goes with"),
        ("gguf_matvec", {"x": torch.zeros(2, 256)}, r"x must have the shape \[1, 256\]"),
        ("awq_matmul", {"group_size": 0}, "group_size"),
        ("moe_topk", {"topk": 38}, "only 37 experts"),
        ("mla_prefill", {"softmax_scale": float("nan")}, "softmax_scale must be a finite number"),
        ("mla_prefill", {"cu_seqlens": torch.tensor([0, 2, 9]).int()}, "must run from 0 to 5, not from 0 to 9"),
        ("mla_prefill", {"cu_seqlens": torch.tensor([0, 7, 5]).int()}, "decreases after entry 1"),
        ("mla_prefill", {"cu_seqlens_k": torch.tensor([0, 1, 5]).int()}, "2 queries and only 1 keys"),
    ],
)
def test_arguments_that_do_not_fit_together(op, changes, message):
    with pytest.raises(ValueError, match=message):
        call(op, CALLS[op], **changes)


@pytest.mark.parametrize("op", ["awq_expert_matmul", "awq_moe"])
@pytest.mark.parametrize("stray", [2, -2, 2**31 - 1, -(2**31)])
def test_an_expert_that_does_not_exist_contributes_nothing(op, stray):
    ids = CALLS[op]["topk_ids"]
    assert bits(call(op, CALLS[op], topk_ids=torch.where(ids < 0, stray, ids))) == bits(call(op, CALLS[op]))


def test_a_map_that_leads_nowhere_contributes_nothing():
    ids = torch.tensor([[1, 0], [0, 2], [0, 1]], dtype=torch.int32)
    mapped = call("awq_moe", CALLS["awq_moe"], topk_ids=ids, expert_map=torch.tensor([1, 0, 99], dtype=torch.int32))
    assert bits(mapped) == bits(call("awq_moe", CALLS["awq_moe"]))


@pytest.mark.parametrize("stray", [16, -2, 2**62])
def test_a_slot_outside_the_cache_is_skipped(stray):
    arguments = CALLS["kv_cache_quant"]
    skipped = call("kv_cache_quant", arguments, slot_mapping=torch.tensor([3, stray, 15]))
    assert bits(skipped) == bits(call("kv_cache_quant", arguments))


def test_nan_logits_still_choose_distinct_experts():
    _, ids = kernels.moe_topk(torch.full((1, 6), torch.nan), 4)
    assert len(set(ids[0].tolist()) & set(range(6))) == 4


def test_a_parameter_is_taken_like_any_tensor():
    x = CALLS["mx_qdq"]["x"]
    assert torch.equal(kernels.mx_qdq(torch.nn.Parameter(x), "mxfp4"), kernels.mx_qdq(x, "mxfp4"))
