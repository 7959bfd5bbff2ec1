import itertools

import pytest

from conformance.cases.ids import parse_id
from conformance.engine.triggers import Triggers

BASE = parse_id("awq_matmul-g128-float16-m16-n64-k256-normal")
CASES = [
    BASE.changed(m=m, k=k, group_size=size, dtype=dtype)
    for m, k, size, dtype in itertools.product((1, 16, 33, 300), (256, 384, 2048), (32, 128), ("float16", "bfloat16"))
]


@pytest.mark.parametrize(
    ("fails", "said"),
    [
        (lambda p: p.group_size == 32 and p.m > 128, {"group_size is 32", "m > 128"}),
        (
            lambda p: p.k >= 1024 and p.dtype == "bfloat16" and p.group_size == 128,
            {"k >= 1024", "dtype is bfloat16", "group_size is 128"},
        ),
        (lambda p: p.k % 256 != 0, {"k is no multiple of 256"}),
        (lambda p: p.m == 1, {"m is 1"}),
        (lambda p: True, set()),
    ],
)
def test_further_calls_find_the_edge_between_the_cases(fails, said):
    failing, passing = ([case for case in CASES if fails(case.params) == side] for side in (True, False))
    found = Triggers(failing, passing, lambda case: True, lambda case: fails(case.params)).find()
    assert set(map(str, found)) == said
