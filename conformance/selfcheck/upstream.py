"""The inputs and tolerances of vLLM's tests, to score them on the same catalogue.

Every dtype, format, group size and tolerance is theirs. Their largest shapes are cut down, and of a grid each value
is taken once. As there, a kernel is called once, on plain tensors with no guards or poison.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from conformance.api import Numerics
from conformance.cases import Case, build_problems, make_case
from conformance.engine.foreground import Foreground
from conformance.executors.host import Host
from conformance.executors.tensors import to_torch, torch_dtype
from conformance.formats import Array
from conformance.judging.standard import checked_outputs
from conformance.op import Problem, Refuted, Reply

_Accepts: TypeAlias = Callable[[Array, Array], bool]
_Tests: TypeAlias = Iterator[tuple[Case, _Accepts]]

_HALVES = ("float16", "bfloat16")
_LEGACY_AND_K = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q5_0", "Q8_0")
_QTYPES = ("IQ1_M", "IQ1_S", "IQ2_S", "IQ2_XS", "IQ3_S", "IQ3_XXS", "IQ4_NL", "IQ4_XS", *_LEGACY_AND_K)


def _close(atol: float, rtol: float) -> _Accepts:
    return lambda got, reference: bool(np.allclose(got, reference, rtol, atol))


def _mean_error_under(limit: float) -> _Accepts:
    return lambda got, reference: bool(np.abs(got - reference).mean() < limit * np.abs(reference).mean())


def _fp8_quant() -> _Tests:
    for dtype, (static, rows) in itertools.product(_HALVES, ((False, None), (True, None), (True, 17))):
        yield make_case("fp8_quant", dtype=dtype, m=11, k=11, static=static, pad_rows_to=rows), np.array_equal


def _mx_qdq() -> _Tests:
    for dtype in _HALVES:
        yield make_case("mx_qdq", "scaled_groups", scale_rule="even", dtype=dtype, m=1, k=2048), np.array_equal


def _mx_dequant() -> _Tests:
    for dtype in _HALVES:
        yield make_case("mx_dequant", "scaled_groups", out_dtype=dtype, m=688, k=512), np.array_equal


def _gguf_dequant() -> _Tests:
    for qtype, k in itertools.product(_QTYPES, (256, 1024)):
        yield make_case("gguf_dequant", qtype=qtype, n=256, k=k), _close(1e-2, 4e-2)


def _gguf_matvec() -> _Tests:
    for qtype, k in itertools.product(_QTYPES, (256, 1024)):
        yield make_case("gguf_matvec", "uniform", qtype=qtype, n=256, k=k), _close(1, 0.1)


def _gguf_matmul() -> _Tests:
    for qtype, (m, k) in itertools.product(_LEGACY_AND_K, ((7, 1024), (83, 1024), (128, 256))):
        yield make_case("gguf_matmul", "uniform", qtype=qtype, m=m, n=256, k=k), _close(1, 0.1)


def _awq_moe() -> _Tests:
    names = ("m", "n", "k", "experts", "topk", "group_size")
    grid = (
        (1, 2048, 128, 8, 2, -1),
        (33, 128, 1024, 8, 2, 128),
        (64, 128, 128, 64, 6, 32),
        (222, 128, 128, 8, 6, 32),
    )
    for values in grid:
        yield make_case("awq_moe", "normal", **dict(zip(names, values, strict=True))), _mean_error_under(4e-2)


def _mla_prefill() -> _Tests:
    """The test's wrapper casts to FP8, so a kernel that only takes FP8 is tried too."""
    for dtype, (length, heads) in itertools.product(("bfloat16", "float8_e4m3fn"), ((128, 16), (512, 4))):
        yield make_case("mla_prefill", dtype=dtype, heads=heads, lengths=[length]), _close(0.1, 0.05)


TESTS: Mapping[str, Callable[[], _Tests]] = {
    "fp8_quant": _fp8_quant,
    "mx_qdq": _mx_qdq,
    "mx_dequant": _mx_dequant,
    "gguf_dequant": _gguf_dequant,
    "gguf_matvec": _gguf_matvec,
    "gguf_matmul": _gguf_matmul,
    "awq_moe": _awq_moe,
    "mla_prefill": _mla_prefill,
}


def applies(op: str, kernel: Foreground) -> bool:
    """Whether the kernel claims a case of those tests. One that does not has not escaped them."""
    return any(kernel.info.claiming(op, case.params)[0] for case, _ in TESTS[op]())


def failing(op: str, kernels: Mapping[str, Foreground], seed: int) -> set[str]:
    """The names of the kernels that those tests fail."""
    failed: set[str] = set()
    for case, accepts in TESTS[op]():
        problems = functools.cache(functools.partial(build_problems, case, seed))
        for name in kernels.keys() - failed:
            for method in kernels[name].info.claiming(op, case.params)[0]:
                if not _passes(kernels[name].host, method.key, problems()[0], accepts):
                    failed.add(name)
    return failed


def _passes(host: Host, key: int, problem: Problem, accepts: _Accepts) -> bool:
    arguments = {
        name: to_torch(value.copy()) if isinstance(value, np.ndarray) else value
        for name, value in problem.arguments.items()
    }
    if "out_dtype" in arguments:
        arguments["out_dtype"] = torch_dtype(arguments["out_dtype"])
    try:
        outputs = checked_outputs(problem, Reply(host.outputs(host.guarded("", host.prepared(key, arguments)))))
    except Refuted:
        return False
    with np.errstate(all="ignore"):
        comparisons = problem.op.compare(problem, outputs, Numerics())
        # The FP8 test takes the kernel's scale on trust.
        return all(accepts(got, expected.ideal) for expected, got in comparisons if expected.name != "scale")
