"""A method's declared `Numerics` in plain words, with its precision class."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from conformance.api import Numerics
from conformance.cases import data_root
from conformance.errors import InputError
from conformance.files.document import Document
from conformance.reports.markup import one_line
from conformance.reports.records import recorded_class

NO_CLASS = "none"
_WORDS = {
    "intermediates": "rounds intermediates to {}",
    "activation_block": "quantizes activations in blocks of {}",
    "activation_format": "quantizes activations to {}",
    "operands": "rounds 16-bit inputs to {}",
    "probabilities": "keeps softmax weights in {}",
    "accumulator_bits": "sums in an accumulator of {} bits",
    "accumulator_rounds": "rounds that sum to nearest",
    "promote_every": "adds that sum into float32 every {} products",
    "min_scale": "keeps dynamic scales at {} or more",
    "fp8_max": "takes {} as the greatest e4m3fnuz value",
    "flush_subnormals": "may flush subnormals to zero",
    "deterministic": "may give other bits for the same call",
    "split_k": "forms a sum in up to {} stored parts",
    "normalized_probabilities": "normalizes softmax weights before it rounds them",
    "full_range": "divides amax by 127.5 or 7.5 for a symmetric integer scale",
    "batch_invariant": "gives a token the same bits in any batch",
    "offsets": "folds zero points into {} offsets",
    "zero_point_first": "adds the zero point before it rounds",
    "bias_after_rounding": "adds the bias to a rounded product",
}


@dataclass(frozen=True, order=True)
class Arithmetic:
    precision: str
    words: str

    @classmethod
    def read(cls, numerics: Mapping[str, Any], op: str) -> "Arithmetic":
        words = ", ".join(_words(name, value) for name, value in numerics.items())
        return cls(
            recorded_class(numerics, op) or NO_CLASS, one_line(words) or "declares nothing narrower than float32"
        )


@cache
def class_titles() -> dict[str, str]:
    """From the tightest class to the loosest."""
    stated = Document.read(data_root() / "suites.yaml").data["certification"]["precision_classes"]
    return {name: stated[name]["title"] for name in sorted(stated)} | {NO_CLASS: "no class admits it"}


def _words(name: str, value: Any) -> str:
    """A field that this release does not know is given as it was recorded."""
    with suppress(TypeError, ValueError, InputError):
        if conventions := Numerics(**{name: value}).conventions():
            return conventions[0]
    return (
        _WORDS[name].format(f"{value:.3g}" if isinstance(value, float) else value)
        if name in _WORDS
        else f"{name}={value}"
    )
