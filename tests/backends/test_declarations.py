"""What a backend's class claims, and the mistakes that are refused when it is loaded."""

import pytest
import torch

from conformance import Backend, Numerics, implements
from conformance.cases.suites import make_case
from conformance.errors import InputError
from conformance.executors.discovery import find_backend
from conformance.executors.inspection import inspect_backend


def backend(function=None, op="fp8_quant", attributes=None, **declaration):
    method = implements(op, **declaration)(function or (lambda self, x, format, granularity, scale: None))
    return type("Acme", (Backend,), {"quantize": method, **(attributes or {})})


def claiming(cls, **values):
    case = make_case("fp8_quant", **values)
    return [method.name for method in inspect_backend(cls, "spec").claiming(case.op_name, case.params)[0]]


@pytest.mark.parametrize(
    ("declaration", "claimed", "unclaimed"),
    [
        ({}, {"format": "e5m2fnuz", "static": True, "layout": "stepped"}, {"scale_ub": 2.0}),
        ({"format": ["e4m3fn"]}, {}, {"format": "e5m2"}),
        ({"format": "E5M2"}, {"format": "e5m2"}, {}),
        ({"dtype": ["bf16", torch.float32]}, {"dtype": "float32"}, {"dtype": "float16"}),
        ({"where": "k % 128 == 0 and m > 1"}, {"k": 256}, {"k": 96}),
        ({"layouts": ["contiguous"]}, {}, {"layout": "unaligned"}),
        ({"layouts": ["contiguous", "strided"]}, {"layout": "transposed"}, {"layout": "unaligned"}),
        ({"function": lambda self, x: None}, {}, {"static": True}),
        ({"function": lambda self, **arguments: None, "where": "m < 9"}, {"scale_ub": 2.0, "m": 1}, {"m": 9}),
        ({"function": lambda self, y: None, "prepare": lambda x, scale: {}}, {"static": True}, {"pad_rows_to": 17}),
    ],
)
def test_what_is_not_narrowed_is_claimed(declaration, claimed, unclaimed):
    cls = backend(**declaration)
    assert claiming(cls, **claimed) == ["quantize"] and claiming(cls, **unclaimed) == []


def test_subclasses_inherit_claims_and_may_change_or_drop_them():
    base = backend(format=["e4m3fn"], attributes={"name": "base"})

    class Overriding(base):
        def quantize(self, x): ...

    class Redeclaring(base):
        @implements("fp8_quant", format=["e5m2"])
        def quantize(self, x): ...

    class Adding(base):
        @implements("fp8_quant")
        def fallback(self, x): ...

    class Dropping(Adding):
        quantize = None

    assert (base.name, Overriding.name) == ("base", "Overriding")
    assert (claiming(Overriding), claiming(Overriding, format="e5m2")) == (["quantize"], [])
    assert (claiming(Redeclaring), claiming(Redeclaring, format="e5m2")) == ([], ["quantize"])
    assert (claiming(Adding), claiming(Dropping)) == (["quantize", "fallback"], ["fallback"])
    assert claiming(base) == ["quantize"]


@pytest.mark.parametrize(
    ("declaration", "nearest"),
    [
        ({"op": "fp8_qaunt"}, "fp8_quant"),
        ({"function": lambda self, x, granulrity: None}, "granularity"),
        ({"function": lambda self, x, scael=None: None}, "scale"),
        ({"formats": ["e4m3fn"]}, "format"),
        ({"format": ["e4m3nf"]}, "e4m3fn"),
        ({"dtype": ["bflaot16"]}, "bfloat16"),
        ({"require": "sm>=89"}, "requires"),
        ({"requires": "avx2 and gpu_memroy>=8"}, "gpu_memory"),
        ({"where": "group_sise == 32"}, "group_size"),
        ({"layouts": ["contigous"]}, "contiguous"),
        ({"prepare": "repakc", "attributes": {"repack": lambda self, x: {}}}, "repack"),
        ({"prepare": lambda x, sacle: {}}, "scale"),
        ({"attributes": {"arrays": "numpi"}}, "numpy"),
    ],
)
def test_a_misspelling_is_refused_with_the_nearest_name(declaration, nearest):
    with pytest.raises(InputError, match=f"Acme.*did you mean '{nearest}'"):
        inspect_backend(backend(**declaration), "spec")


def test_numerics_are_checked_where_they_are_written():
    with pytest.raises(InputError, match="did you mean 'bfloat16'"):
        Numerics(intermediates="bfloat61")
    with pytest.raises(InputError, match="accumulator_bits"):
        Numerics(accumulator_bits=0)


def test_a_later_api_and_an_empty_backend_are_refused():
    with pytest.raises(InputError, match="api is 99"):
        inspect_backend(backend(attributes={"api": 99}), "spec")
    with pytest.raises(InputError, match="implements nothing"):
        inspect_backend(type("Empty", (Backend,), {}), "spec")


def test_a_backend_is_named_in_three_ways(project, monkeypatch):
    monkeypatch.syspath_prepend(project.path)
    project.write("acme_module.py", "from conformance import Backend\nclass Acme(Backend): ...")
    project.write("acme-1.dist-info/METADATA", "Name: acme\nVersion: 1")
    project.write("acme-1.dist-info/entry_points.txt", "[conformance.backends]\nacme-npu = acme_module:Acme")
    for spec in ("acme-npu", "acme_module:Acme", f"{project.path}/acme_module.py:Acme"):
        assert find_backend(spec).name == "Acme"
    for spec, nearest in (("acme-nup", "acme-npu"), ("acme_module:Acne", "Acme")):
        with pytest.raises(InputError, match=f"did you mean '{nearest}'"):
            find_backend(spec)


def test_the_reason_comes_from_the_method_that_is_for_the_format():
    class Two(Backend):
        @implements("gguf_matvec", qtype=["Q4_0"])
        @implements("gguf_matvec", qtype=["Q4_K"], layouts=["contiguous"])
        def product(self, x, blocks, qtype): ...

    case = make_case("gguf_matvec", qtype="Q4_K", layout="sliced")
    assert inspect_backend(Two, "two").claiming("gguf_matvec", case.params) == ([], "strided input is not claimed")
