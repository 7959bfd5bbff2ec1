"""Why values make no case: the op's own objections, and the harness's."""

import math

from conformance.op import Op
from conformance.op.signature import Signature

MOST_ELEMENTS = 1 << 36
MOST_REPEATS = 10_000


def objections(op: Op, params: Signature, pattern: str) -> list[tuple[str, str]]:
    """Each with the parameter to blame. `pattern` is empty for real tensors."""
    return list(op.objections(params, pattern)) or beyond_limits(op, params, pattern)


def beyond_limits(op: Op, params: Signature, pattern: str) -> list[tuple[str, str]]:
    if (params.repeat or 0) > MOST_REPEATS:
        return [("repeat", f"repeat is over the limit of {MOST_REPEATS:,}")]
    for name in filter(params.is_set, ("sampled", "call_sequence")):
        if not pattern or op.patterns[pattern].examiner:
            return [(name, f"{name} needs an input that is generated, and held as tensors")]
    if params.sampled and (params.layout or params.call_sequence):
        return [("sampled", "sampled goes with no layout and no call_sequence")]
    if (elements := op.elements(params)) > MOST_ELEMENTS:
        size = f"about 2^{math.log2(elements):.0f} elements"
        return [("", f"a tensor would have {size}, over the limit of 2^{MOST_ELEMENTS.bit_length() - 1}")]
    return []
