"""The parsers of `requires` and `where`: their meaning, their messages, and fuzzing."""

import contextlib

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from conformance.errors import InputError
from conformance.gating import requires, where

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
FACTS = {"avx2": True, "sm": 89, "gpus": 1, "memory": 1 << 34, "gfx": "gfx942", "acme.gen": "three"}
ATOMS = {"avx2": True, "neon": False, "sm>=89": True, "sm > 89": False, "gpus==1": True, "gpu_memory<8GiB": False}


def combined(inner):
    return (
        inner.map(lambda one: f"not {one}")
        | inner.map(lambda one: f"({one})")
        | st.tuples(inner, st.sampled_from(["and", "or"]), inner).map(" ".join)
    )


def soup(words):
    return st.lists(st.sampled_from(words) | st.text(max_size=3), max_size=10).flatmap(
        lambda parts: st.sampled_from(["".join(parts), " ".join(parts)])
    )


@seeded
@given(st.recursive(st.sampled_from(sorted(ATOMS)), combined, max_leaves=8))
def test_requires_has_pythons_precedence(text):
    python = text
    for atom, value in ATOMS.items():
        python = python.replace(atom, str(value))
    assert (requires.parse(text).unmet(FACTS, None) is None) == eval(python)


@seeded
@given(soup(["sm", "gfx", "memory", "torch", "acme.gen", "has", "package", "and", "or", "not", *"()<>'\"", ">=", "=="]))
@example("sm>=" + "9" * 400)
@example("memory>=" + "9" * 400)
@example("sm>=8.9e1")
@example("torch>=" + "9" * 1900)
@example('package("\0")')
@example("(" * 1000)
def test_requires_parses_or_explains(text):
    try:
        requirement = requires.parse(text)
    except InputError as error:
        assert str(error).startswith("requires ")
    else:
        unmet = requirement.unmet(FACTS, None)
        assert unmet is None or unmet.status == "gated"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("avx22", "did you mean 'avx2'"),
        ("sm>=8.9", "write 89"),
        ("sm>=89 && avx2", "cannot read"),
        ("sm>=89 avx2", "expected `and` or `or`"),
        ("(sm>=89", "it ends where"),
        ("has(aiter)", "needs a name in quotes"),
        ('__import__("os")', "there is no function"),
        ("torch>=two", "is not a version"),
        ("gpus>=many", "compared with a number"),
        ("gpu_memroy>=1.5", "did you mean 'gpu_memory'"),
        ("trch>=2.11", "did you mean 'torch'"),
        ("cuda>=12.4", "cannot be compared"),
        ("", "it ends where"),
    ],
)
def test_requires_names_the_mistake(text, message):
    with pytest.raises(InputError, match=message):
        requires.parse(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("k % 128 == 0", True),
        ("K % 96 == 0", False),
        ("1 < m <= 8 and k in (128, 256)", True),
        ("n % 64 == 0 and m > 8", False),
        ("n % 64 == 0", True),
        ("k // (m - 8) > 0", False),
    ],
)
def test_where(text, expected):
    where.check(text, ["m", "n", "k"])
    assert where.holds(text, {"m": 8, "n": None, "k": 256}) is expected


@pytest.mark.parametrize("text", ["open('x')", "k.real", "'a' * k", "[k for k in (1,)]", "k = 1", "q > 1", "k" * 500])
def test_where_refuses_all_but_arithmetic(text):
    with pytest.raises(InputError, match="where"):
        where.check(text, ["m", "k"])


@seeded
@given(soup(["m", "k", "0", "9", "**", "//", "in", "not", "and", "or", "==", *"()[],+-*%<&"]))
@example("9**9**9**9")
@example("-" * 390 + "k")
@example("(" * 199 + "k" + ")" * 199)
def test_where_gives_an_answer_for_all_that_it_accepts(text):
    with contextlib.suppress(InputError):
        where.check(text, ["m", "k"])
        assert where.holds(text, {"m": 0, "k": 7}) in (True, False)
