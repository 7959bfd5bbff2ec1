"""The base of the kernels whose steps can be replaced."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from conformance.selfcheck.kernels import wrappers
from conformance.selfcheck.kernels.steps import Step
from conformance.selfcheck.shelf import Declared, Run


class Block(Declared, ABC):
    """What is derived from a block, by other steps or by one of the `wrappers`, keeps its declaration."""

    @abstractmethod
    def __call__(self, *args: Any, **arguments: Any) -> Any: ...

    def declaring(self, without: Sequence[str] = (), **declaration: Any) -> Self:
        return replace(self, without=without, declaration=declaration)

    def but(self, **steps: Any) -> Self:
        return replace(self, **steps)

    def given(self, **changes: Callable[[Any], Any]) -> "Block":
        return self._as(wrappers.given(self, **changes))

    def rewired(self, changes: Callable[[dict[str, Any]], dict[str, Any]]) -> "Block":
        return self._as(wrappers.rewired(self, changes))

    def then(self, change: Step, output: int = 0) -> "Block":
        return self._as(wrappers.then(self, change, output))

    def remembering(self, name: str) -> "Block":
        return self._as(wrappers.remembering(self, name))

    def unless(self, condition: Callable[[dict[str, Any]], Any], special: Run) -> "Block":
        return self._as(wrappers.only_if(condition, special, self))

    def _as(self, run: Run) -> "Block":
        return _Wrapped(run, declaration=self.declaration, without=self.without)


@dataclass(frozen=True)
class _Wrapped(Block):
    run: Run

    def __call__(self, **arguments: Any) -> Any:
        return self.run(**arguments)
