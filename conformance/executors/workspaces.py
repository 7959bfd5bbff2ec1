"""Results that lie in memory which the kernel goes on using."""

from collections import deque
from collections.abc import Callable, Sequence

import torch

from conformance.executors.tensors import as_integers

_MOST_HELD, _MOST_BYTES = 4, 1 << 22


class EarlierResults:
    """The latest results are kept alive, so no allocator can give out their memory again."""

    def __init__(self) -> None:
        self._held: deque[Sequence[torch.Tensor]] = deque(maxlen=_MOST_HELD)

    def is_overwritten(self, result: Sequence[torch.Tensor], other_call: Callable[[], object]) -> bool:
        """Whether `result` changes in calls on other values. They are made only if an earlier one lies there."""
        earlier = {tensor.data_ptr() for tensors in self._held for tensor in tensors if tensor.numel()}
        if sum(tensor.nbytes for tensor in result) <= _MOST_BYTES:
            self._held.append(result)
        shared = [as_integers(tensor) for tensor in result if tensor.data_ptr() in earlier]
        before = [tensor.clone() for tensor in shared]
        for _ in range(_MOST_HELD if shared else 0):
            other_call()
        return not all(map(torch.equal, shared, before))
