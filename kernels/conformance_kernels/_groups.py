"""How scales cover a matrix."""

from typing import NamedTuple

from conformance_kernels._call import Call

# The values of qc::Granularity.
_CODES = {"tensor": 0, "token": 1, "channel": 1, "group": 2, "block": 3}


class Groups(NamedTuple):
    """A granularity and a group size as the kernels take them, and the shape of the scales."""

    code: int
    size: int
    shape: tuple[int, int]


def granularity_code(call: Call, granularity: str, *allowed: str) -> int:
    return call.choice("granularity", granularity, {name: _CODES[name] for name in allowed} or _CODES)


def groups(call: Call, rows: int, columns: int, granularity: str, group_size: int | None = None) -> Groups:
    code = granularity_code(call, granularity)
    if granularity not in ("group", "block"):
        if group_size is not None:
            raise call.error(f"group_size goes with the granularities group and block, not with {granularity}")
        return Groups(code, 0, (1 if granularity == "tensor" else rows, 1))
    size = call.count("group_size", group_size)
    return Groups(code, size, (rows if granularity == "group" else -(-rows // size), -(-columns // size)))
