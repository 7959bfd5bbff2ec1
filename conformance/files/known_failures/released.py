"""Causes that the first release gave, and that lists may still name."""

import itertools

_FITS = (
    "16-bit intermediates", "activations quantized to int8", "operands rounded to FP8", "narrower probabilities",
    "a narrow accumulator", "a floor on the scale", "a maximum of 224", "flushed subnormals",
    "many 16-bit partial sums", "probabilities normalized before they are rounded",
    "a scale over the full integer range",
)  # fmt: skip
# It gave one of these where it named no mechanism, and some looser limits admitted the errors.
FITTED_CAUSES = tuple(
    f"errors fit {' and '.join(fits)}" for count in (1, 2) for fits in itertools.permutations(_FITS, count)
)
