import pytest

from conformance import Numerics
from conformance.diagnosis.declarations import looser_declaration
from conformance.ops import get_op


@pytest.mark.parametrize(
    ("shares", "suggested"),
    [({"float16": 0.01, "bfloat16": 0.04}, "float16"), ({"float16": 3.0, "bfloat16": 0.4}, "bfloat16")],
)
def test_the_finer_16_bit_type_is_suggested_if_it_passes(shares, suggested):
    def share(numerics):
        return shares.get(numerics.intermediates, 9.0)

    _, advice = looser_declaration(get_op("fp8_quant"), Numerics(), share, one_sided=False, gross=False)
    assert f'Numerics(intermediates="{suggested}")' in str(advice)
