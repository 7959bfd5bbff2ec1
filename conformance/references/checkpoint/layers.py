"""One linear layer: which tensors its scheme calls for, and whether it has them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.errors import InputError
from conformance.formats import load
from conformance.references.checkpoint.configs import Config
from conformance.references.checkpoint.holdings import FLOATS as FLOATS
from conformance.references.checkpoint.holdings import ROLES as ROLES
from conformance.references.checkpoint.holdings import Holding
from conformance.references.checkpoint.remarks import Flaw as Flaw
from conformance.references.checkpoint.remarks import Gap, Remark, doubted
from conformance.references.checkpoint.schemes import Scheme
from conformance.references.checkpoint.tensors import Tensor
from conformance.references.checkpoint.weights import Weights

# For each role, the shapes and the dtypes that its tensor may have.
Wanted = dict[str, tuple[Sequence[tuple[int, ...]], tuple[str, ...]]]
ONE: list[tuple[int, ...]] = [()]
# A scheme may leave them unused: tools write scales for activations that an engine need not quantize.
_OPTIONAL = ("input_scale", "input_zero", "shape", "bias")


@dataclass(frozen=True)
class Layer:
    """A matrix, under the checkpoint's name for it. This class reads plain floats, and `layouts` the rest."""

    held: Holding
    scheme: Scheme
    config: Config

    @property
    def name(self) -> str:
        return self.held.name

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """By their values in `ROLES`."""
        return self.held.tensors

    @property
    def method(self) -> str:
        return self.config.method

    @property
    def transposed(self) -> bool:
        return self.held.transposed

    @property
    def dtype(self) -> str:
        """What the weight is stored as."""
        return self.tensors["weight"].dtype

    @property
    def shape(self) -> tuple[int, int]:
        """`[N,K]`: outputs and inputs."""
        rows, columns = self.tensors["weight"].shape
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def has_inputs_in_order(self) -> bool:
        """Whether each group's inputs are neighbours."""
        index = self.tensors.get("group_index")
        return index is None or bool((np.diff(index.read().reshape(-1)) >= 0).all())

    @cached_property
    def remarks(self) -> list[Remark]:
        """Where its tensors' names, dtypes and shapes contradict the config, or are not understood."""
        strangers = self.held.strangers if self.scheme.weight or self.held.is_quantized else []
        unknown = [Gap.of(tensor, "is unknown, and may change its layer's weights", self.name) for tensor in strangers]
        doubt = f"{self.config.unknown[0]} may explain that" if self.config.unknown else ""
        if self.held.stack and self.method not in ("gguf", "mxfp4", "mlx"):
            doubt = "tools lay stacks out in many ways"
        return [*unknown] or [doubted(remark, doubt) for remark in self._contradictions()]

    def flaws(self) -> Iterator[Flaw]:
        return (remark for remark in self.remarks if isinstance(remark, Flaw))

    def flaw(self, role: str, problem: str) -> Flaw:
        return Flaw.of(self.tensors[role], problem, self.name)

    def gap(self, role: str, problem: str) -> Gap:
        return Gap.of(self.tensors[role], problem, self.name)

    def _contradictions(self) -> Iterator[Remark]:
        if (spec := self.scheme.weight) is None and self.dtype not in FLOATS:
            kind = self.flaw if self.method != "none" or self.dtype.startswith("float8") else self.gap
            yield kind("weight", f"is {self.dtype}, but the config leaves this layer unquantized")
        elif spec is None and "scale" in self.tensors:
            yield self.flaw("scale", "is a scale for a layer that the config leaves unquantized")
        elif spec is not None:
            hint = "; if it is to stay so, add it to the ignored layers" * (self.dtype in FLOATS)
            kind = self.flaw if self.dtype in (*FLOATS, "float8_e4m3fn", "float8_e5m2") else self.gap
            yield kind("weight", f"is {self.dtype}, but the config says {spec}{hint}")

    def _misfits(self, wanted: Wanted) -> Iterator[Remark]:
        """Axes of length 1 are free."""
        spec, activation = self.scheme.weight, self.scheme.activation
        if activation and activation.static:
            wanted = wanted | {"input_scale": (ONE, FLOATS)}
            wanted |= {} if activation.symmetric else {"input_zero": (ONE, ("int8", "int32"))}
        if unused := self.tensors.keys() - {"weight", *wanted, *_OPTIONAL}:
            yield from (self.gap(role, f"has no known meaning for {spec}") for role in sorted(unused))
            return
        for role, (shapes, dtypes) in wanted.items():
            if (tensor := self.tensors.get(role)) is None:
                name = f"{self.held.stack or self.name}.{self._usual_name(role)}"
                yield Flaw(f"{self.tensors['weight'].file}: {name} is missing ({self.scheme})", self.name)
            elif _squeezed(tensor.shape) not in map(_squeezed, shapes):
                needs = f"{spec} on a weight of {list(self.shape)} needs {list(shapes[0])}"
                kind = self.gap if self._may_be_finer(role) else self.flaw
                yield kind(role, f"has the shape {list(tensor.shape)}, but {needs}")
            elif tensor.dtype not in dtypes:
                yield self.gap(role, f"is {tensor.dtype}, and for {spec} it is read as {' or '.join(dtypes)}")

    def _may_be_finer(self, role: str) -> bool:
        """Than the config can say: a scale for each fused shard or, under `fp8`, for each row."""
        size, spec = self.tensors[role].size, self.scheme.weight
        is_by_row = (self.method, spec and spec.granularity, role, size) == ("fp8", "tensor", "scale", self.shape[0])
        return is_by_row or (size in (2, 3) and self.name.endswith(("qkv_proj", "gate_up_proj", "w13", "qkv")))

    def _usual_name(self, role: str) -> str:
        spec = self.scheme.weight
        names = [name for name, its_role in ROLES.items() if its_role == role]
        if role == "scale" and self.method == "fp8" and spec and spec.granularity == "block":
            return "weight_scale_inv"
        if spec and spec.family == "nvfp4" and role in ("global_scale", "input_scale"):
            return names[-1 if self.method == "compressed-tensors" else 0 if self.method == "modelopt" else -2]
        return names[-1 if self.method in ("awq", "gptq", "mlx", "mxfp4") else 0]

    def read(self) -> Weights:
        """Raises `InputError` if it has a flaw, or is not understood."""
        for remark in self.remarks:
            raise InputError(remark)
        return self._read()

    def _read(self) -> Weights:
        return Weights(None, self._oriented(self.tensors["weight"].read()))

    def _oriented(self, data: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(data.T) if self.transposed else data

    def number(self, role: str) -> float:
        tensor = self.tensors[role]
        value = load(tensor.read().reshape(-1))[0]
        with np.errstate(divide="ignore"):  # compressed-tensors stores the reciprocal of a global scale
            return float(1 / value if tensor.name.partition("[")[0].endswith("_global_scale") else value)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
