"""What a later `api` brings is claimed by an older backend only where it names it."""

import pytest

from conformance import Backend, implements
from conformance import extend as ext
from conformance.cases.suites import make_case
from conformance.certify.plan import recorded_backend
from conformance.engine.environment import describe_backend
from conformance.executors import inspection


class Grown(ext.Op):
    name = "grown"
    patterns = {"normal": ext.Pattern(lambda p, rng: {})}

    class signature(ext.Signature):
        format: str = ext.choice(("old", "new"), "old", since={"new": 2})
        clamp: float | None = ext.number(claimable=True, since=2)
        biased: bool | None = ext.flag(since=2)
        switches = {"bias": "biased"}

        def inputs(self):
            return {"x": ext.Tensor("float32", 4), "bias": ext.Tensor("float32", 4) if self.biased else None}


def takes_all(self, **arguments):
    pass


def names_bias(self, x, bias=None):
    pass


NEW = ({"format": "new"}, {"clamp": 7}, {"biased": True})


@pytest.mark.parametrize(
    ("api", "method", "claims", "claimed"),
    [
        (1, takes_all, {}, [False, False, False]),
        (1, takes_all, {"format": ["old", "new"], "clamp": [7]}, [True, True, False]),
        (1, names_bias, {}, [False, False, True]),
        (2, takes_all, {}, [True, True, True]),
    ],
)
def test_claims(register, monkeypatch, api, method, claims, claimed):
    register(Grown())
    monkeypatch.setattr(inspection, "API_VERSION", 2)
    monkeypatch.setattr(method, "conformance_declarations", (), raising=False)
    backend = type("Tried", (Backend,), {"api": api, "kernel": implements("grown", **claims)(method)})
    inspected = inspection.inspect_backend(backend, "tried")
    for info in (inspected, recorded_backend("Tried", describe_backend(inspected))):
        assert info.claiming("grown", make_case("grown").params)[0]
        assert [bool(info.claiming("grown", make_case("grown", **each).params)[0]) for each in NEW] == claimed


def test_a_new_parameter_that_is_unset_leaves_ids_as_they_were(register):
    register(Grown())
    assert make_case("grown").id == "grown-old-normal"
