"""Reported bugs that take a certain sequence of calls."""

from typing import Any

from torch import Tensor

from conformance.selfcheck.catalogue.kit import Shelf
from conformance.selfcheck.catalogue.reported.base import right

_weight_matmul = right("fp8_weight_matmul")


class PackedOnce:
    """Keeps a copy of the latest weights. It holds the tensor too, so that no other can get its address."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __call__(self, **arguments: Any) -> Tensor:
        weight = arguments["weight"]
        key = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
        if key not in self._latest:
            self._latest = {key: (weight, weight.clone())}
        return _weight_matmul(**arguments | {"weight": self._latest[key][1]})


weight_only = Shelf("fp8_weight_matmul")
# https://github.com/ooples/AiDotNet.Tensors/pull/583
# Packed weights are cached under the array that they came from. If that array is rewritten in place between two calls,
# the second uses the old weights. The reported product has unquantized weights.
weight_only.faulty("public_weights_rewritten_in_place", "memory", "at the same addresses", PackedOnce())
