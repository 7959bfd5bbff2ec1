import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import conformance
from conformance.cases import Case, build_problems, load_cases, tasks_of
from conformance.engine import Runner
from conformance.executors.in_process import InProcess
from conformance.executors.tensors import to_torch
from conformance.formats import numpy_dtype
from conformance.functions import recorded
from conformance.ops import all_ops, get_op
from conformance.ops.models import ModelOp

pytestmark = pytest.mark.filterwarnings("error:recording")

KERNEL_OPS = [name for name, op in all_ops().items() if not isinstance(op, ModelOp) and op.bind().tensors]
VARIANTS = [
    ("mla_prefill", {"lengths": (3, 0, 5), "key_lengths": (9, 2, 5), "return_lse": True}),
    ("mla_prefill", {"lengths": (7,), "dtype": "float8_e4m3fn", "descale": True}),
    ("kv_cache_quant", {"page_size": 16, "granularity": "token", "format": "int8"}),
    ("paged_attention", {"queries": 4, "mixed": True, "window": 8}),
    ("moe_topk", {"experts": 160, "groups": 8, "topk_groups": 3, "topk": 6}),
    ("rms_norm_quant", {"residual": True}),
    ("fp8_quant", {"m": 0}),
]
WEIGHT = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
SCALE = torch.full((64, 1), 0.5)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my calls"


@pytest.fixture(scope="module")
def here():
    with InProcess() as executor:
        yield Runner(executor), executor.inspect(["torch"])


def linear(x, weight, scale, bias=None):
    return (x.float() @ (weight.float() * scale).T).to(x.dtype)


def rows(m, dtype=torch.float16):
    return torch.randn(m, 256).to(dtype)


def recorder(folder, kernel=linear, **keywords):
    return conformance.record("fp8_weight_matmul", kernel, folder, **keywords)


def stored(folder):
    problems = (build_problems(case, 0)[0] for case in load_cases([folder]))
    return sorted(problems, key=lambda problem: vars(problem.params).get("m", 0))


def sizes(folder):
    return [problem.params.m for problem in stored(folder)]


def bits(arguments):
    return {k: (v.dtype, v.shape, v.tobytes()) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}


@pytest.mark.parametrize(("name", "values"), [*((name, {}) for name in KERNEL_OPS), *VARIANTS])
def test_every_op_comes_back_bit_for_bit_from_a_moved_folder_and_passes(name, values, folder, here):
    op, (runner, backends) = get_op(name), here
    problem = build_problems(Case(name, vars(op.bind(values)), next(iter(op.patterns))), 0)[0]
    written = [key for key in op.signature.in_place if problem.arguments[key] is not None]
    result = [np.zeros(each.shape, numpy_dtype(each.dtype)) for each in op.outputs(problem)][: -len(written) or None]

    def kernel(**arguments):
        for key in written:
            arguments[key].view(torch.uint8).zero_()
        return result

    given = {k: to_torch(v.copy()) if isinstance(v, np.ndarray) else v for k, v in problem.arguments.items()}
    assert conformance.record(name, kernel, folder)(**given) is result
    (case,) = load_cases([shutil.move(folder, folder.with_name("moved"))])
    assert bits(runner.problems(case)[0].arguments) == bits(problem.arguments)
    outcome = runner.examine(next(tasks_of(case, backends)))
    assert outcome.passed, outcome.message


def test_one_call_is_kept_for_each_shape_however_it_is_made(folder):
    wrapped, first = recorder(folder), rows(3)
    assert torch.equal(wrapped(first, WEIGHT, SCALE), linear(first, WEIGHT, SCALE))
    wrapped(rows(3), scale=SCALE, weight=WEIGHT, bias=None)
    recorder(folder, lambda *args: linear(*args))(rows(3), WEIGHT, SCALE)
    wrapped(rows(4), WEIGHT, SCALE)
    wrapped(rows(5), WEIGHT, SCALE)
    wrapped(rows(5, torch.bfloat16), WEIGHT, SCALE)
    assert sizes(folder) == [3, 4, 5, 5]
    np.testing.assert_array_equal(stored(folder)[0].arguments["x"], first.numpy())
    assert sum(file.stat().st_size for file in folder.glob("tensors/*")) < 2 * WEIGHT.nbytes


def test_plain_arguments_come_from_the_call_the_defaults_the_keywords_and_the_result(folder):
    def quantize(x, scale_ub=2.0):
        return x.to(torch.float8_e5m2), torch.ones(len(x), 1)

    wrapped = conformance.record("fp8_quant", quantize, folder, format="e5m2")
    wrapped(rows(2))
    wrapped(rows(2), 3.0)
    found = {(p.params.format, p.params.granularity, p.params.scale_ub) for p in stored(folder)}
    assert found == {("e5m2", "token", 2.0), ("e5m2", "token", 3.0)}


def test_strided_activations_are_repeated_strided(folder):
    recorder(folder)(torch.randn(3, 512).half()[:, :256], WEIGHT, SCALE)
    assert stored(folder)[0].call.layouts == {"x": "sliced"}


@pytest.mark.parametrize("limit", ["max_call_bytes", "max_total_bytes"])
def test_what_is_over_a_limit_is_said_once(folder, limit):
    wrapped = recorder(folder, **{limit: 25_000})
    with pytest.warns(UserWarning, match=rf"{limit}=25,000.*x\[20, 256\]") as said:
        assert [len(wrapped(rows(m), WEIGHT, SCALE)) for m in (1, 20, 21, 20, 2)] == [1, 20, 21, 20, 2]
    assert (len(said), sizes(folder)) == (1, [1, 2])


def test_threads_and_another_process_lose_nothing(folder):
    def calls(counts):
        wrapped = recorder(folder, lambda x, weight, scale: x[:, :64])
        for m in counts:
            wrapped(rows(m), WEIGHT, SCALE)

    recorder(folder)(first := rows(1), WEIGHT, SCALE)
    other = multiprocessing.get_context("fork").Process(target=calls, args=[range(12, 0, -1)], daemon=True)
    other.start()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(calls, [range(7, 17), range(16, 6, -1)] * 2))
    other.join(60)
    assert (other.exitcode, sizes(folder)) == (0, [*range(1, 17)])
    np.testing.assert_array_equal(stored(folder)[0].arguments["x"], first.numpy())


def test_an_interrupted_call_leaves_the_suite_valid(folder, monkeypatch):
    def write(path, content, whole=recorded.write_atomically):
        if path.suffix == ".yaml":
            raise KeyboardInterrupt
        whole(path, content)

    recorder(folder)(rows(1), WEIGHT, SCALE)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(recorded, "write_atomically", write)
        recorder(folder)(rows(2), WEIGHT, SCALE)
    assert sizes(folder) == [1]
    recorder(folder)(rows(2), WEIGHT, SCALE)
    assert sizes(folder) == [1, 2]


def test_a_call_that_raises_or_returns_the_wrong_shape_is_kept(folder):
    with pytest.raises(ZeroDivisionError):
        recorder(folder, lambda x, weight, scale: 1 / 0)(rows(1), WEIGHT, SCALE)
    with pytest.warns(UserWarning, match=r"output must be float16\[2, 64\]"):
        recorder(folder, lambda x, weight, scale: x)(rows(2), WEIGHT, SCALE)
    assert sizes(folder) == [1, 2]


def test_a_folder_that_cannot_be_written_does_not_stop_the_model(folder):
    wrapped = recorder(folder)
    (folder / "tensors").touch()
    with pytest.warns(UserWarning, match="tensors is not a folder"):
        assert len(wrapped(rows(2), WEIGHT, SCALE)) == 2
    with pytest.raises(ValueError, match="is not a folder"):
        recorder(folder / "tensors")


def test_traced_and_captured_calls_run_and_are_left_for_an_eager_one(folder, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)  # a backend that ran in this process may have set it
    wrapped, x = recorder(folder), rows(2)
    with pytest.warns(UserWarning, match="torch.compile"):
        compiled = torch.compile(lambda x: wrapped(x, WEIGHT, SCALE), backend="eager", fullgraph=True)
        assert torch.equal(compiled(x), linear(x, WEIGHT, SCALE))
    with pytest.warns(UserWarning, match="meta tensors"):
        assert wrapped(x.to("meta"), WEIGHT.to("meta"), SCALE.to("meta")).is_meta
        assert torch.vmap(lambda x: wrapped(x, WEIGHT, SCALE))(x[None]).shape == (1, 2, 64)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="CUDA graph"):
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        wrapped(x, WEIGHT, SCALE)
    assert not list(folder.iterdir())
    wrapped(x, WEIGHT, SCALE)
    assert sizes(folder) == [2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_capture_is_left_whole_and_an_eager_call_on_the_gpu_is_kept(folder):
    wrapped, graph = recorder(folder), torch.cuda.CUDAGraph()
    x, weight, scale = (each.cuda() for each in (rows(2), WEIGHT, SCALE))
    expected = linear(x, weight, scale)
    with pytest.warns(UserWarning, match="CUDA graph"), torch.cuda.graph(graph):
        captured = wrapped(x, weight, scale)
    graph.replay()
    assert torch.equal(captured, expected)
    assert not list(folder.iterdir())
    assert torch.equal(wrapped(x, weight, scale), expected)
    (problem,) = stored(folder)
    assert np.array_equal(problem.arguments["x"], x.cpu().numpy())


@pytest.mark.parametrize(
    ("kernel", "keywords", "said"),
    [
        (lambda x, weights, scale: x, {}, "needs 'weights'.*did you mean 'weight'"),
        (lambda x, weight: x, {}, "also needs scale"),
        (linear, {"fromat": "e4m3fn"}, "no argument 'fromat'"),
        (linear, {"format": "e4m3f"}, "format cannot be 'e4m3f'"),
        (linear, {"max_call_bytes": "1GB"}, "max_call_bytes must be a number"),
    ],
)
def test_wrong_names_are_refused_before_any_call(folder, kernel, keywords, said):
    with pytest.raises(ValueError, match=said):
        recorder(folder, kernel, **keywords)
    assert not folder.exists()


def test_a_wrong_shape_is_refused_before_the_kernel_runs(folder):
    with pytest.raises(ValueError, match="x must have 2 axes"):
        recorder(folder, lambda x, weight, scale: pytest.fail("it was called"))(rows(2)[None], WEIGHT, SCALE)
