import numpy as np
import pytest

from conformance.bounds.estimate import Estimate
from conformance.bounds.limits import Expected
from conformance.cases.ids import parse_id
from conformance.cases.tasks import tasks_of
from conformance.diagnosis import places
from conformance.diagnosis.values import describe_values
from conformance.engine.runner import Runner
from conformance.formats.numbers import E4M3FN, FLOAT16

AXES = ("row", "column")
TIES = (E4M3FN.magnitudes[:-1] + E4M3FN.magnitudes[1:]) / 2
VALUES = np.concatenate([TIES, TIES * (1 + 1e-4), TIES * (1 - 1e-4), [500, 1000]]) * np.array([[1], [-1]])


def nearest(x, **rest):
    return E4M3FN.round(x, saturate=True, **rest)


@pytest.mark.parametrize(
    ("got", "said"),
    [
        (nearest(VALUES * (1 + 1e-9)), "rounds ties away from zero"),
        (nearest(VALUES, rounding=np.trunc), "truncates toward zero instead of rounding to nearest"),
        (nearest(FLOAT16.round(VALUES)), "rounds twice, first to float16 or bfloat16"),
        (E4M3FN.round(VALUES), "does not saturate"),
        (nearest(VALUES).clip(-240, 240), "saturates at 240, not at 448"),
        (nearest(VALUES).clip(-384, None), "saturates at -384, not at -448"),
        (nearest(VALUES).clip(None, 384), "saturates at 384, not at 448"),
        (nearest(VALUES) * (np.abs(nearest(VALUES)) >= E4M3FN.min_normal), "flushes subnormals to zero"),
    ],
)
def test_a_mechanism_that_reproduces_the_output_is_named(got, said):
    expected = Expected("q", AXES, Estimate(VALUES), E4M3FN, saturate=True)
    assert [(str(finding), finding.cause) for finding in describe_values(expected, got)] == [(said, True)]


def test_a_factor_is_measured_and_noise_is_not_explained():
    rng = np.random.default_rng(0)
    value = rng.standard_normal((16, 64))
    expected = Expected("output", AXES, Estimate(value, 1e-5), FLOAT16)
    with np.errstate(all="ignore"):
        assert [*map(str, describe_values(expected, FLOAT16.round(2 * value)))] == ["output is 2× the reference"]
        assert not list(describe_values(expected, FLOAT16.round(value + rng.normal(0, 0.01, value.shape))))


@pytest.mark.parametrize(
    ("index", "said"),
    [
        (np.s_[:, -3:], ["only the last 3 columns"]),
        (np.s_[5], ["only row 5"]),
        (np.s_[:, 31::32], ["only columns 31 mod 32"]),
        (np.s_[3, 7], []),
        (np.s_[:], []),
    ],
)
def test_places(index, said):
    wrong = np.zeros((16, 256), bool)
    wrong[index] = True
    assert [*map(str, places.by_index(wrong, AXES))] == said


def test_parts_and_features():
    rng = np.random.default_rng(0)
    ids, codes = rng.integers(0, 8, (64, 2)), rng.integers(0, 16, (64, 32))
    reach = (ids == np.arange(8)[:, None, None]).any(axis=2)
    wrong = np.broadcast_to(reach[5][:, None], codes.shape)
    assert [*map(str, places.by_part(wrong, {"expert": reach}))] == ["only expert 5"]
    assert not list(places.by_feature(wrong, [("the code", codes)]))
    assert [*map(str, places.by_feature(codes == 9, [("the code", codes)]))] == ["only where the code is 9"]


def test_a_cause_is_confirmed_on_a_probe_where_no_dense_data_can_be(pool):
    """Poison in the rest of the page would give NaN too, but on any data."""
    backends = pool.inspect(["conformance.selfcheck.catalogue:paged_attention_cap_overflows"])
    case = "paged_attention-int8-token-soft_cap30-kv2-g5-d64-bfloat16-to_bfloat16-page16-q1-c130-repeated-spare3-steep"
    (task,) = tasks_of(parse_id(case), backends)
    result = Runner(pool).run(task)
    assert (result.status, result.symptom) == ("failed", "NaN or Inf") and "last page" not in result.message
