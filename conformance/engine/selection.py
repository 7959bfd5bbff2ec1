"""Which part of a run one machine takes, and how the parts know that they belong together."""

import hashlib
from collections.abc import Iterable

from conformance.files.results import Key


def shard_of(case_id: str, count: int) -> int:
    """A case's shard, from 1. It hangs on the id alone, so new cases move no old ones."""
    return int.from_bytes(hashlib.sha256(case_id.encode()).digest()[:8], "big") % count + 1


def digest(keys: Iterable[Key]) -> str:
    """Equal for two runs of the same cases on the same methods, in any order."""
    return hashlib.sha256("\n".join(sorted("\t".join(key) for key in keys)).encode()).hexdigest()[:16]
