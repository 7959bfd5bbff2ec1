"""One linear layer: which tensors its scheme calls for, and how they are laid out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import gguf
import numpy as np

from conformance.errors import InputError
from conformance.formats import FLOAT_DTYPES, Array, FloatFormat, decode_e8m0, load
from conformance.formats.packing import AWQ_ORDER, unpack_int32
from conformance.references.checkpoint.schemes import Scheme, Spec
from conformance.references.checkpoint.tensors import Tensor
from conformance.references.checkpoint.weights import Weights

# The last part of a tensor's name, and what it is to its layer.
ROLES = {
    "weight": "weight", "qweight": "weight", "weight_packed": "weight",
    "weight_scale": "scale", "weight_scale_inv": "scale", "scales": "scale",
    "weight_zero_point": "zero", "qzeros": "zero", "weight_g_idx": "group_index",
    "weight_scale_2": "global_scale", "weight_global_scale": "global_scale",
    "input_scale": "input_scale", "act_scale": "input_scale", "input_scale_2": "input_scale",
    "input_global_scale": "input_scale", "input_zero_point": "input_zero",
}  # fmt: skip
FLOATS = (*FLOAT_DTYPES, "float64")


class Flaw(str):
    """A message on what is wrong, which knows the `layer` that it is about, if it is about one."""

    layer: str

    def __new__(cls, message: str, layer: str = "") -> "Flaw":
        flaw = super().__new__(cls, message)
        flaw.layer = layer
        return flaw

    @classmethod
    def of(cls, tensor: Tensor, problem: str) -> "Flaw":
        return cls(f"{tensor.where} {problem}", tensor.name.rpartition(".")[0])


@dataclass(frozen=True)
class Layer:
    """A matrix, under the checkpoint's name for it.

    Attributes:
        tensors: By their values in `ROLES`.
        method: The tool whose layout they have.
        transposed: An unquantized weight is stored as `[K,N]`, as GPT-2's are.
    """

    name: str
    scheme: Scheme
    tensors: Mapping[str, Tensor]
    method: str
    reordered: bool = True
    transposed: bool = False

    @property
    def dtype(self) -> str:
        """What the weight is stored as."""
        return self.tensors["weight"].dtype

    @property
    def _words(self) -> int:
        """How many integer codes one int32 holds, or 0 if they are not packed so."""
        spec = self.scheme.weight
        return {"int4": 8, "int8": 4}.get(spec.family, 0) if spec and self.dtype == "int32" else 0

    @property
    def _by_input(self) -> bool:
        """The rows of its tensors are inputs or their groups, as AWQ and Quark store grouped 4-bit weights."""
        spec = self.scheme.weight
        grouped = self.method == "awq" or (self.method == "quark" and spec is not None and spec.granularity == "group")
        return grouped and self._words == 8

    @property
    def shape(self) -> tuple[int, int]:
        """`[N,K]`: outputs and inputs."""
        spec, (rows, columns) = self.scheme.weight, self.tensors["weight"].shape
        if spec is None or self.dtype in FLOATS:
            return (columns, rows) if self.transposed else (rows, columns)
        if spec.family == "gguf":
            return rows, gguf.quant_shape_from_byte_shape((columns,), gguf.GGMLQuantizationType[spec.format])[0]
        if isinstance(spec.element, FloatFormat):
            return rows, columns * 8 // spec.element.bits
        return (columns * 8, rows) if self._by_input else (rows, columns * (self._words or 1))

    def flaws(self) -> Iterator[Flaw]:
        """Where its tensors' names, dtypes and shapes contradict the config. No data is read."""
        weight, spec = self.tensors["weight"], self.scheme.weight
        if spec is None:
            if self.dtype not in FLOATS:
                yield Flaw.of(weight, f"is {self.dtype}, but the config leaves this layer unquantized")
            elif "scale" in self.tensors:
                yield Flaw.of(self.tensors["scale"], "is a scale for a layer that the config leaves unquantized")
        elif self.dtype not in _weight_dtypes(spec):
            hint = "; if it is to stay so, add it to the ignored layers" * (self.dtype in FLOATS)
            yield Flaw.of(weight, f"is {self.dtype}, but the config says {spec}{hint}")
        elif spec.family != "gguf":
            yield from self._scale_flaws(spec)

    def _scale_flaws(self, spec: Spec) -> Iterator[Flaw]:
        rows, columns = spec.groups(self.shape).scale_shape
        scales: list[tuple[int, ...]] = [(columns, rows) if self._by_input else (rows, columns)]
        if spec.granularity in ("tensor", "channel") and not self._by_input:
            scales += [(rows,)] + [()] * (rows == 1)
        wanted: dict[str, tuple[Sequence[tuple[int, ...]], tuple[str, ...]]] = {}
        wanted["scale"] = (scales, {"mx": ("uint8",), "nvfp4": ("float8_e4m3fn",)}.get(spec.family, FLOATS))
        one: list[tuple[int, ...]] = [(), (1,), (1, 1)]
        if spec.family == "fp8" and spec.granularity == "block":
            wanted["scale"] = (scales, (*FLOATS, "uint8"))
        if spec.family == "nvfp4":
            wanted["global_scale"] = (one, FLOATS)
        if not spec.symmetric or ("zero" in self.tensors and spec.family.startswith("int")):
            words = -(-rows // (self._words or 1))
            packed = [(columns, words)] if self._by_input else [(words, columns), (words,)]
            is_packed = self._words and getattr(self.tensors.get("zero"), "dtype", "") == "int32"
            wanted["zero"] = (packed + scales * (rows == 1) if is_packed else scales, ("int8", "uint8", "int32"))
        if "group_index" in self.tensors:
            wanted["group_index"] = ([(self.shape[1],)], ("int32", "int64"))
        activation = self.scheme.activation
        if activation and activation.static:
            wanted["input_scale"] = (one, FLOATS)
            wanted |= {} if activation.symmetric else {"input_zero": (one, ("int8", "int32"))}
        for role, (shapes, dtypes) in wanted.items():
            if (tensor := self.tensors.get(role)) is None:
                name = f"{self.name}.{self._usual_name(role)}"
                yield Flaw(f"{self.tensors['weight'].file}: {name} is missing ({self.scheme})", self.name)
            elif tensor.shape not in shapes:
                weight = f"{spec} on a weight of {list(self.shape)}"
                yield Flaw.of(tensor, f"has the shape {list(tensor.shape)}, but {weight} needs {list(shapes[0])}")
            elif tensor.dtype not in dtypes:
                yield Flaw.of(tensor, f"is {tensor.dtype}, but {spec} needs {' or '.join(dtypes)}")

    def _usual_name(self, role: str) -> str:
        spec = self.scheme.weight
        names = [name for name, its_role in ROLES.items() if its_role == role]
        if role == "scale" and self.method == "fp8" and spec and spec.granularity == "block":
            return "weight_scale_inv"
        if spec and spec.family == "nvfp4" and role in ("global_scale", "input_scale"):
            return names[-1 if self.method == "compressed-tensors" else -2]
        return names[-1 if self.method == "awq" else 0]

    def read(self) -> Weights:
        """Raises `InputError` if it has a flaw."""
        for flaw in self.flaws():
            raise InputError(flaw)
        spec, data = self.scheme.weight, self.tensors["weight"].read()
        if spec is None or spec.family == "gguf":
            return Weights(spec, np.ascontiguousarray(data.T) if self.transposed else data)
        stored = self.tensors["scale"].read()
        scale = self._per_group(spec, decode_e8m0(stored) if stored.dtype == np.uint8 else load(stored))
        zero = order = None
        data = data.view(np.uint8) if spec.family == "mx" else data
        if spec.family.startswith("int"):
            data, zero = self._integers(spec, data)
        if "group_index" in self.tensors:
            order = np.argsort(self.tensors["group_index"].read(), kind="stable")
            data = data[:, order]
        activation = self.scheme.activation
        static = activation is not None and activation.static
        input_scale = self._number("input_scale") if static else None
        input_zero = int(self._number("input_zero")) if static and "input_zero" in self.tensors else 0
        global_scale = self._number("global_scale") if spec.family == "nvfp4" else 1.0
        return Weights(spec, data, scale, zero, global_scale, order, input_scale, input_zero)

    def _number(self, role: str) -> float:
        tensor = self.tensors[role]
        value = load(tensor.read().reshape(-1))[0]
        with np.errstate(divide="ignore"):  # compressed-tensors stores the reciprocal of a global scale
            return float(1 / value if tensor.name.endswith("_global_scale") else value)

    def _per_group(self, spec: Spec, values: Array) -> Array:
        return (values.T if self._by_input else values).reshape(spec.groups(self.shape).scale_shape)

    def _integers(self, spec: Spec, data: Array) -> tuple[Array, Array | None]:
        """Codes `[N,K]` and zero points. Signed 4-bit ones are both raised by 8."""
        raised = 8 * (spec.format == "int4")
        codes = self._unpacked(spec, data) if self._words else data + raised
        codes = np.ascontiguousarray(
            codes.T if self._by_input else codes, np.int8 if spec.family == "int8" else np.uint8
        )
        if "zero" not in self.tensors:
            return codes, np.full(spec.groups(self.shape).scale_shape, 8.0) if raised else None
        zero, rows = self.tensors["zero"].read(), spec.groups(self.shape).scale_shape[0]
        if self._words and zero.dtype == np.int32 and rows > 1:
            zero = self._unpacked(spec, zero if self._by_input else zero.T)[..., :rows]
            zero = zero if self._by_input else zero.T
        else:
            zero = zero.astype(np.int64) + raised
        return codes, self._per_group(spec, zero.astype(np.float64)) if zero.any() or spec.family == "int4" else None

    def _unpacked(self, spec: Spec, words: Array) -> Array:
        if spec.family == "int8":  # stored with 128 added
            return (np.ascontiguousarray(words).view(np.uint8) ^ 128).view(np.int8)
        codes = unpack_int32(words, AWQ_ORDER if self.reordered else range(8))
        # compressed-tensors has added the 8 already; the others store two's complement.
        return codes ^ 8 if spec.format == "int4" and self.method != "compressed-tensors" else codes


def _weight_dtypes(spec: Spec) -> tuple[str, ...]:
    if spec.family == "fp8":
        return (f"float8_{spec.format}",)
    if spec.family.startswith("int"):
        return ("int32", "int8")
    return ("uint8", f"float8_{spec.element.name}") if spec.format.startswith("mxfp8") else ("uint8",)
