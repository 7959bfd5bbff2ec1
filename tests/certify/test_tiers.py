import pytest

from conformance import Numerics
from conformance.cases.claims import Method
from conformance.certify.tiers import award_tiers


def method(key=0, where=None, claims=None, **numerics):
    return Method(key, f"m{key}", "fp8_quant", claims or {}, frozenset(["x"]), Numerics(**numerics), where=where)


@pytest.mark.parametrize(
    ("methods", "precision", "lacking"),
    [
        ([method()], "A", ""),
        ([method(where="k % 16 == 0")], "A", ""),
        ([method(intermediates="bfloat16")], "B", ""),
        ([method(0, "m <= 4"), method(1, "m > 4", intermediates="float16")], "B", ""),
        ([method(0, activation_block=32), method(1)], "A", ""),
        ([], "", "no certified method claims"),
        ([method(claims={"format": ("e4m3fn",)})], "", "claims fp8_quant-e5m2"),
        ([method(activation_block=32)], "", "looser than class B"),
        ([method(min_scale=1.0)], "", "looser than class B"),
        ([method(where="k in (32, 64)")], "", "too narrowly: it leaves out k = 128"),
        ([method(where="m < 100")], "", "too narrowly: it leaves out m = 640"),
        ([method(0, "m < 100"), method(1, "m >= 100", activation_block=32)], "", "too narrowly"),
    ],
)
def test_a_tier_caps_how_loose_and_how_narrow_a_claim_is(issuer, methods, precision, lacking):
    (award,) = award_tiers(issuer.edition, methods)
    assert award.precision == precision and lacking in award.lacking and bool(award.lacking) == bool(lacking)


@pytest.mark.parametrize(
    ("numerics", "precision"),
    [
        ({"min_scale": 1 / (448 * 512), "fp8_max": 224}, "A"),
        ({"accumulator_bits": 14, "promote_every": 128}, "B"),
        ({"probabilities": "e4m3fn", "accumulator_bits": 14, "promote_every": 64}, "C"),
        ({"accumulator_bits": 14}, "D"),
        ({"accumulator_bits": 14, "promote_every": 4096}, "D"),
        ({"accumulator_bits": 8}, None),
        ({"activation_block": 1 << 20}, "D"),
        ({"activation_block": 32, "activation_format": "e5m2"}, None),
        ({"accumulator_bits": 11, "accumulator_rounds": True}, "E"),
        ({"accumulator_bits": 11}, None),
    ],
)
def test_precision_classes(issuer, numerics, precision):
    assert issuer.edition.rules.precision_of(Numerics(**numerics)) == precision
