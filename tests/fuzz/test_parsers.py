"""A short, seeded run of each fuzzing target."""

import contextlib
import random

import pytest
from fuzz.targets import SEEDS, TARGETS

from conformance.errors import InputError


def mutated(seed, rng):
    data = bytearray(seed)
    for _ in range(rng.choice([0, 1, 1, 2, 6])):
        place, other = rng.randrange(len(data)), rng.randrange(len(data))
        data[place : place + rng.choice([0, 1, 1, 1])] = rng.choice([rng.randbytes(1), data[other : other + 1]])
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_gives_a_result_or_a_clear_error(name):
    rng, target, results = random.Random(0), TARGETS[name], 0
    for _ in range(60 if name in ("results", "bundle", "checkpoint") else 1000):
        seed = rng.choice(SEEDS[target])
        with contextlib.suppress(InputError):
            target(mutated(seed if any(seed[1:]) else seed[:-8] + rng.randbytes(4), rng))
            results += 1
    assert results >= 5
