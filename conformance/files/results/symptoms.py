"""The kinds of wrong output. They are coarser than a diagnosis, so that one fault keeps its kind on other data."""

NOT_FINITE, ZEROS = "NaN or Inf", "all zeros"
WRONG, SLIGHT, GROSS = "wrong values", "slightly wrong values", "grossly wrong values"


def is_alike(one: str, other: str) -> bool:
    """Other data may move a fault to the next size of error, but not from slight to gross."""
    return one == other or {one, other} in ({WRONG, SLIGHT}, {WRONG, GROSS})
