"""Find the tightest declaration under which outputs that failed would pass."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from conformance.api import Numerics
from conformance.formats import float_format
from conformance.op import Finding, Op

_MEANINGS = {
    "intermediates": "16-bit intermediates",
    "activation_block": "activations quantized to int8",
    "operands": "operands rounded to FP8",
    "probabilities": "narrower probabilities",
    "accumulator_bits": "a narrow accumulator",
    "promote_every": "a narrow accumulator",
    "min_scale": "a floor on the scale",
    "fp8_max": "a maximum of 224",
    "flush_subnormals": "flushed subnormals",
    "split_k": "many 16-bit partial sums",
    "normalized_probabilities": "probabilities normalized before they are rounded",
    "full_range": "a scale over the full integer range",
}
# These move the right answer. Every other field only widens its limits.
_MOVING = {"min_scale", "fp8_max", "full_range"}
_UNDERFLOW = {"flush_subnormals", "normalized_probabilities"}
_ACCUMULATOR = {"accumulator_bits", "promote_every"}
_USUAL_PROMOTION = 128
# Of the declarations whose limits the errors use this much of, the op's first is taken.
_GOOD_FIT = 0.5


def looser_declaration(
    op: Op, declared: Numerics, share: Callable[[Numerics], float], *, one_sided: bool, gross: bool
) -> list[Finding]:
    """What the errors fit, and the declaration.

    Args:
        share: The worst error as a share of its limit under a declaration.
        one_sided: The errors lean toward zero, which only an accumulator's do.
        gross: They are too large for roundings, however wide some limit may be.
    """
    steps = [
        (name, value) for name, values in op.relaxations.items() for value in values if _loosens(declared, name, value)
    ]
    steps = [step for step in steps if not gross or step[0] in _MOVING | _UNDERFLOW]
    if not steps or (not _MOVING & op.relaxations.keys() and share(replace(declared, **dict(steps))) > 1):
        return []
    for candidates in _rounds(steps, one_sided):
        fitting = [(used, changes) for changes in candidates if (used := share(replace(declared, **changes))) <= 1]
        if any(changes == {"intermediates": "float16"} for _, changes in fitting):  # it is the tighter of the two
            fitting = [fit for fit in fitting if fit[1] != {"intermediates": "bfloat16"}]
        if fitting:
            changes = max(fitting, key=lambda fit: min(fit[0], _GOOD_FIT))[1]
            promoted = {"promote_every": _USUAL_PROMOTION, **changes}
            if "accumulator_bits" in changes and share(replace(declared, **promoted)) <= 1:
                changes = promoted
            meanings = dict.fromkeys(_MEANINGS.get(name, name.replace("_", " ")) for name in changes)
            passing = replace(declared, **changes)
            return [
                Finding(f"errors fit {' and '.join(meanings)}"),
                Finding("looser", f"if that is intended, this case passes with numerics={passing!r}", advice=True),
            ]
    return []


def _rounds(steps: list[tuple[str, Any]], one_sided: bool) -> Iterator[list[dict[str, Any]]]:
    """One field loosened, then two. An unpromoted accumulator fits almost anything, so it needs evidence."""
    of_accumulator = [dict([step]) for step in steps if step[0] in _ACCUMULATOR]
    others = [dict([step]) for step in steps if step[0] not in _ACCUMULATOR]
    if one_sided:
        yield from (of_accumulator, others)
    else:
        yield from (others, [{"promote_every": _USUAL_PROMOTION, **changes} for changes in of_accumulator])
    paired = [step for step in steps if one_sided or step[0] not in _ACCUMULATOR]
    yield from ([dict(pair)] for pair in itertools.combinations(paired, 2) if pair[0][0] != pair[1][0])


def _loosens(declared: Numerics, name: str, value: Any) -> bool:
    current = getattr(declared, name)
    if name in ("intermediates", "probabilities"):
        return float_format(value).precision < float_format(current).precision
    if name == "accumulator_bits":
        return bool(value < current)
    if name in ("activation_block", "split_k"):
        return bool(value > (current or 0))
    return bool(value != current)
