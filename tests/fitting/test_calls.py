"""Call sequences, far rows, batch invariance and the pace of a CPU, on every op that they bear on."""

from dataclasses import replace

import pytest
import torch

from conformance import Numerics
from conformance.cases import Task, make_case
from conformance.cases.fitting import can_fit
from conformance.engine.foreground import Foreground
from conformance.errors import InputError
from conformance.executors.pace import Pace
from conformance.ops import all_ops

OPS = sorted(name for name, op in all_ops().items() if can_fit(op))
PRODUCTS = [name for name in OPS if all_ops()[name].bind().flops() and name != "gguf_matvec"]


@pytest.fixture
def examine(monkeypatch):
    """Runs a case on the torch backend, whose arguments go through `change` first."""
    backend = Foreground("torch")

    def run(case, change=lambda arguments: arguments, numerics=None, explain=False):
        prepared = type(backend.host).prepared
        monkeypatch.setattr(
            type(backend.host), "prepared", lambda h, k, given, *rest: prepared(h, k, change(given), *rest)
        )
        method = backend.info.claiming(case.op_name, case.params)[0][0]
        method = replace(method, numerics=numerics or method.numerics)
        outcome = backend.runner.examine(Task(case, backend.info, method), explain=explain)
        monkeypatch.undo()
        return outcome

    return run


def case_of(name, **values):
    op = all_ops()[name]
    return make_case(name, next(iter(op.patterns)), **values)


@pytest.mark.parametrize("name", OPS)
def test_a_copy_that_is_kept_by_address_is_seen(examine, name):
    case, kept = case_of(name, call_sequence="same_address"), {}
    first = case.op.laid_out[0]

    def cached(arguments):
        return {**arguments, first: kept.setdefault(arguments[first].data_ptr(), arguments[first].clone())}

    assert examine(case).passed
    assert examine(case, cached).status == "failed"


@pytest.mark.parametrize("name", OPS)
def test_a_larger_call_comes_first(examine, name):
    case, sizes = case_of(name, call_sequence="after_larger"), []
    assert examine(case, lambda given: sizes.append(given[case.op.laid_out[0]].numel()) or given).passed
    assert sizes[0] > sizes[1]


@pytest.mark.parametrize("name", sorted(set(OPS) - {"gguf_matvec"}))
@pytest.mark.parametrize("bits", [31, 32])
def test_a_row_offset_that_wraps_is_seen(examine, name, bits):
    case = case_of(name, layout="far", **({"k": 384} if name == "awq_dequant" else {}))
    first = case.op.laid_out[0]

    def wrapped(arguments):
        index = torch.arange(len(arguments[first]))
        return {**arguments, first: arguments[first][index * (index * arguments[first].stride(0) < 1 << bits)]}

    assert examine(case).passed
    assert examine(case, wrapped).status == "failed"


@pytest.mark.parametrize("name", PRODUCTS)
def test_bits_that_hang_on_the_batch_are_seen_if_invariance_is_claimed(examine, name):
    many = {"contexts": [5] * 33} if "contexts" in all_ops()[name].parameters else {}
    many |= {"m": 33} if name in ("gguf_attention", "indexer_logits") else {}
    case, invariant = case_of(name, **many), Numerics(batch_invariant=True)
    factors = ("softmax_scale", "b_global_scale", "b_scale", "scale", "k_scale", "x")
    factor = next(key for key in factors if key in case.op.arguments)
    first = case.op.laid_out[0]

    def skewed(arguments):
        return {**arguments, factor: arguments[factor] * 2} if len(arguments[first]) > 200 else arguments

    assert examine(case, skewed).passed
    assert "not batch invariant" in examine(case, skewed, invariant).message


@pytest.mark.parametrize("granularity", ["tensor", "token"])
def test_a_quantizer_is_invariant_although_one_scale_hangs_on_all_tokens(examine, granularity):
    assert examine(case_of("fp8_quant", granularity=granularity), numerics=Numerics(batch_invariant=True)).passed


def test_invariance_needs_determinism():
    with pytest.raises(InputError, match="is deterministic too"):
        Numerics(batch_invariant=True, deterministic=False)


def test_a_cpu_has_no_streams(examine):
    assert examine(case_of("mx_quant", call_sequence="side_stream")).status == "unsupported"


def test_a_slow_method_is_spared_real_models_shapes():
    foreground = Foreground("torch")
    backend = foreground.info
    case = replace(make_case("scaled_mm", m=64, n=4096, k=4096, sampled=True), optional=True, brief=True)
    task, pace = Task(case, backend, backend.claiming("scaled_mm", case.params)[0][0]), Pace(300)
    assert pace.too_slow(task) is None
    result = foreground.runner.run(replace(task, case=case.changed(m=32768)))
    assert (result.status, result.check) == ("gated", "size") and "would take over 2 s" in result.message
    for _ in range(2):
        pace.note(task, 30)
    assert pace.too_slow(task)
    assert pace.too_slow(replace(task, case=replace(case, optional=False))) is None
