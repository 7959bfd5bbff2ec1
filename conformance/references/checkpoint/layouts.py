"""How each tool lays a quantized layer's tensors out."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import gguf
import numpy as np

from conformance.formats import E4M3FN, Array, decode_e8m0, load, unpack_bits
from conformance.formats.gguf import BLOCK_TYPES
from conformance.formats.numbers import NF4
from conformance.formats.packing import AWQ_ORDER, Packing
from conformance.references.checkpoint.configs import Config
from conformance.references.checkpoint.holdings import FLOATS, Holding
from conformance.references.checkpoint.layers import ONE, Layer, Wanted
from conformance.references.checkpoint.remarks import Remark
from conformance.references.checkpoint.schemes import Scheme, Spec
from conformance.references.checkpoint.weights import Weights

_MOST_STATE_BYTES = 1 << 16


class Quantized(Layer):
    """A layer whose weight has a dtype that its layout knows."""

    @classmethod
    def dtypes(cls, spec: Spec) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def spec(self) -> Spec:
        assert self.scheme.weight is not None
        return self.scheme.weight

    @property
    def scale_shape(self) -> tuple[int, int]:
        return self.spec.groups(self.shape).scale_shape

    def _contradictions(self) -> Iterator[Remark]:
        if self.transposed and (self.spec.family != "fp8" or self.spec.granularity == "group"):
            yield self.gap("weight", f"holds {self.spec} input by input, which is no known layout")
        elif "shape" in self.tensors and self.tensors["shape"].size != 2:
            yield self.gap("shape", "is not the shape of a matrix")
        else:
            yield from self._misfits(self._wanted())

    def _wanted(self) -> Wanted:
        raise NotImplementedError

    def _weights(self) -> Weights:
        raise NotImplementedError

    def _read(self) -> Weights:
        weights, activation = self._weights(), self.scheme.activation
        if activation and activation.static:
            zero = int(self.number("input_zero")) if "input_zero" in self.tensors else 0
            weights = replace(weights, input_scale=self.number("input_scale"), input_zero=zero)
        if "group_index" not in self.tensors:
            return weights
        order = np.argsort(self.tensors["group_index"].read().reshape(-1), kind="stable")
        return replace(weights, data=weights.data[:, order], order=order) if (np.diff(order) < 0).any() else weights

    def _scales(self, *, by_input: bool = False) -> Array:
        stored, family = self.tensors["scale"].read(), self.spec.family
        decode = (E4M3FN.decode if family == "nvfp4" else decode_e8m0) if stored.dtype == np.uint8 else load
        return self._per_group(decode(stored), by_input=by_input)

    def _per_group(self, values: Array, *, by_input: bool = False) -> Array:
        return values.reshape(self.scale_shape[::-1]).T if by_input else values.reshape(self.scale_shape)


class Floats(Quantized):
    """FP8, MX and NVFP4: a row is a stream of codes."""

    @classmethod
    def dtypes(cls, spec: Spec) -> tuple[str, ...]:
        if spec.family == "fp8":
            return (f"float8_{spec.format}",)
        return ("uint8", "int8", "uint32", f"float8_{spec.element.name}")

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = super().shape
        return rows, columns * (32 if self.dtype == "uint32" else 8) // self.spec.element.bits

    def _wanted(self) -> Wanted:
        family = self.spec.family
        dtypes = {"mx": ("uint8",), "nvfp4": ("float8_e4m3fn", "uint8")}.get(family, FLOATS)
        dtypes += ("uint8",) * (self.spec.granularity == "block")
        wanted = Wanted(scale=([self.scale_shape[:: -1 if self.transposed else 1]], dtypes))
        if family == "nvfp4" and (self.method != "mlx" or "global_scale" in self.tensors):
            wanted["global_scale"] = (ONE, FLOATS)
        if "zero" in self.tensors:  # some tools write zeros for every format
            wanted["zero"] = ([self.scale_shape], (self.tensors["zero"].dtype,))
        return wanted

    def _weights(self) -> Weights:
        data = self._oriented(self.tensors["weight"].read())
        global_scale = self.number("global_scale") if "global_scale" in self.tensors else 1.0
        data = data if self.spec.family == "fp8" else data.view(np.uint8)
        return Weights(self.spec, data, self._scales(by_input=self.transposed), global_scale=global_scale)


class Integers(Quantized):
    """compressed-tensors' and Quark's: a byte each, or packed along rows with the zero points packed across them."""

    @classmethod
    def dtypes(cls, spec: Spec) -> tuple[str, ...]:
        return ("int32", "int8")

    @property
    def _bits(self) -> int:
        return self.spec.element.bits

    @cached_property
    def shape(self) -> tuple[int, int]:
        rows, columns = super().shape
        if self.dtype != "int32":
            return rows, columns
        stated = self.tensors["shape"].read().reshape(-1).tolist() if "shape" in self.tensors else []
        fits = len(stated) == 2 and self._words(int(stated[1])) == columns  # a last word may be partly filled
        return rows, int(stated[1]) if fits else columns * 32 // self._bits

    def _words(self, codes: int) -> int:
        return -(-codes * self._bits // 32)

    @property
    def _packs_zeros(self) -> bool:
        return self.dtype == getattr(self.tensors.get("zero"), "dtype", "") == "int32" and self.scale_shape[0] > 1

    def _wanted(self) -> Wanted:
        (rows, columns), wanted = self.scale_shape, Wanted(scale=([self.scale_shape], FLOATS))
        if not self.spec.symmetric or "zero" in self.tensors:
            wanted["zero"] = ([(self._words(rows) if self._packs_zeros else rows, columns)], ("int8", "uint8", "int32"))
        if "group_index" in self.tensors:
            wanted["group_index"] = ([(self.shape[1],)], ("int32", "int64"))
        return wanted

    def _contradictions(self) -> Iterator[Remark]:
        if self.dtype == "int32" and "shape" in self.tensors and self.tensors["shape"].size == 2:
            stated = self.tensors["shape"].read().reshape(-1).tolist()
            if stated != list(self.shape):
                yield self.gap("weight", f"is not {stated} codes of {self._bits} bits, packed without gaps")
                return
        yield from super()._contradictions()

    def _weights(self) -> Weights:
        stored, zero = self.tensors["weight"].read(), None
        codes = self._unpacked(stored, self.shape[1]) if self.dtype == "int32" else self._raised(stored)
        if "zero" in self.tensors:
            stored, (rows, columns) = self.tensors["zero"].read(), self.scale_shape
            zero = self._unpacked(stored.reshape(-1, columns).T, rows).T if self._packs_zeros else self._raised(stored)
            zero = self._per_group(zero)
        return self._from_unsigned(codes, zero, self._scales())

    def _raised(self, values: Array) -> Array:
        """Signed values as counted from the least code."""
        return values.astype(np.uint8) + np.uint8(-int(self.spec.element.min))

    def _unpacked(self, words: Array, count: int) -> Array:
        """The first `count` codes of each row, counted from the least."""
        order = AWQ_ORDER if self.config.reordered and self._bits == 4 and self.method != "gptq" else ()
        whole = np.pad(words, ((0, 0), (0, -words.shape[1] % (self._bits // math.gcd(self._bits, 8)))))
        codes = Packing("int32", order=order).unpack(whole, self._bits)[:, :count]
        is_twos_complement = self.spec.format == "int4" and self.method in ("awq", "quark")
        return codes ^ 8 if is_twos_complement else codes

    def _from_unsigned(self, codes: Array, zero: Array | None, scale: Array) -> Weights:
        least = int(self.spec.element.min)
        zero = np.full(self.scale_shape, float(-least)) if zero is None else zero.astype(np.float64)
        if self.spec.family != "int8":
            return Weights(self.spec, np.ascontiguousarray(codes), scale, zero)
        signed = (np.ascontiguousarray(codes) ^ 128).view(np.int8)
        return Weights(self.spec, signed, scale, zero + least if (zero + least).any() else None)


class Awq(Integers):
    """Rows are inputs or their groups, and neighbouring outputs share a word. Quark stores grouped 4-bit weights so."""

    @classmethod
    def dtypes(cls, spec: Spec) -> tuple[str, ...]:
        return ("int32",)

    @cached_property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.tensors["weight"].shape
        return columns * 8, rows

    def _wanted(self) -> Wanted:
        rows, columns = self.scale_shape
        wanted = Wanted(scale=([(columns, rows)], FLOATS))
        if not self.spec.symmetric or "zero" in self.tensors:
            wanted["zero"] = ([(columns, self._words(rows) if self._packs_zeros else rows)], ("int32", "int8", "uint8"))
        if "group_index" in self.tensors:
            wanted["group_index"] = ([(self.shape[1],)], ("int32", "int64"))
        return wanted

    def _codes(self) -> Array:
        return self._unpacked(self.tensors["weight"].read(), self.shape[0]).T

    def _weights(self) -> Weights:
        zero = None
        if "zero" in self.tensors:
            stored = self.tensors["zero"].read().reshape(self.scale_shape[1], -1)
            zero = (self._unpacked(stored, self.shape[0]) if self._packs_zeros else self._raised(stored)).T
            zero = (zero.astype(np.int16) + self.config.zero_bias) % (1 << self._bits)
        return self._from_unsigned(self._codes(), zero, self._scales(by_input=True))


class Gptq(Awq):
    """As AWQ's, but in the weight neighbouring inputs share a word."""

    @cached_property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.tensors["weight"].shape
        return columns, rows * 32 // self._bits

    def _codes(self) -> Array:
        return self._unpacked(self.tensors["weight"].read().T, self.shape[1])


class Affine(Quantized):
    """MLX's: a row is a stream of codes in uint32, and a group has a scale and an offset."""

    @classmethod
    def dtypes(cls, spec: Spec) -> tuple[str, ...]:
        return ("uint32",)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = super().shape
        return rows, columns * 32 // self.spec.element.bits

    def _wanted(self) -> Wanted:
        return dict.fromkeys(("scale", "offset"), ([self.scale_shape], FLOATS))

    def _contradictions(self) -> Iterator[Remark]:
        if self.tensors["weight"].shape[1] * 32 % self.spec.element.bits:
            yield self.flaw("weight", f"has rows that are no whole number of {self.spec.element.bits}-bit codes")
        else:
            yield from super()._contradictions()

    def _weights(self) -> Weights:
        codes = unpack_bits(self.tensors["weight"].read().view(np.uint8), self.spec.element.bits)
        return Weights(self.spec, codes, self._scales(), offset=self._per_group(load(self.tensors["offset"].read())))


class Nf4(Quantized):
    """bitsandbytes' is one stream for the whole matrix. Its shape is in JSON, and its scales may be quantized."""

    @classmethod
    def dtypes(cls, spec: Spec) -> tuple[str, ...]:
        return ("uint8",)

    @staticmethod
    def state_of(held: Holding) -> dict[str, Any]:
        """Empty if it is missing, or is not what bitsandbytes writes for a matrix in NF4."""
        try:
            tensor = held.tensors["state"]
            state = json.loads(tensor.read().tobytes() if tensor.nbytes <= _MOST_STATE_BYTES else b"")
            sizes = [*state["shape"], state["blocksize"], state.get("nested_blocksize", 1)]
            is_known = len(sizes) == 4 and all(type(size) is int and size > 0 for size in sizes)
            return state | {"offset": float(state.get("nested_offset", 0))} if is_known else {}
        except (KeyError, TypeError, ValueError):
            return {}

    @cached_property
    def _state(self) -> dict[str, Any]:
        return self.state_of(self.held)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self._state.get("shape") or super().shape
        return rows, columns

    def _wanted(self) -> Wanted:
        blocks, stored = math.prod(self.scale_shape), self.tensors.get("state")
        wanted = Wanted(table=([(16,)], FLOATS), state=([stored.shape if stored else ()], ("uint8",)))
        if "nested_blocksize" not in self._state:
            return wanted | {"scale": ([(blocks,)], FLOATS)}
        nested = ([(-(-blocks // self._state["nested_blocksize"]),)], FLOATS)
        return wanted | {"scale": ([(blocks,)], ("uint8",)), "nested_scale": nested, "nested_table": ([(256,)], FLOATS)}

    def _contradictions(self) -> Iterator[Remark]:
        if "state" not in self.tensors:
            yield self.flaw("weight", "has no quant_state, which holds its shape")
        elif self._state.get("quant_type") != "nf4":
            yield self.gap("state", "is not that of a matrix in NF4")
        elif self.shape[1] % self._state["blocksize"] or self.shape[1] % 2:
            yield self.gap("weight", "has blocks that run from one row into the next")
        elif 2 * self.tensors["weight"].size != math.prod(self.shape):
            yield self.flaw("weight", f"does not have the size of {list(self.shape)} codes, which its quant_state says")
        elif misfits := list(super()._contradictions()):
            yield from misfits
        elif not np.allclose(load(self.tensors["table"].read()).reshape(-1), NF4.values, atol=2**-8):
            yield self.flaw("table", "is not NF4's")

    def _weights(self) -> Weights:
        scale = self.tensors["scale"].read().reshape(-1)
        if size := self._state.get("nested_blocksize"):
            table, outer = (load(self.tensors[role].read()).reshape(-1) for role in ("nested_table", "nested_scale"))
            scale = table[scale] * outer[np.arange(len(scale)) // size] + self._state["offset"]
        data = self.tensors["weight"].read().reshape(self.shape[0], -1)
        return Weights(self.spec, data, self._per_group(load(scale)))


class Gguf(Quantized):
    """Its blocks hold their own scales. `NAME.scale` multiplies them all."""

    @classmethod
    def dtypes(cls, spec: Spec) -> tuple[str, ...]:
        return ("uint8",)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.tensors["weight"].shape
        return rows, gguf.quant_shape_from_byte_shape((columns,), gguf.GGMLQuantizationType[self.spec.format])[0]

    def _contradictions(self) -> Iterator[Remark]:
        if self.spec.format not in BLOCK_TYPES:
            yield self.gap("weight", f"has the type {self.spec.format}, which the harness cannot decode")
        elif "scale" in self.tensors and self.tensors["scale"].size != 1:
            yield self.gap("scale", "is not one number for its matrix")
        else:
            yield from self._misfits({"scale": (ONE, FLOATS)} if "scale" in self.tensors else {})

    def _weights(self) -> Weights:
        global_scale = self.number("scale") if "scale" in self.tensors else 1.0
        return Weights(self.spec, self.tensors["weight"].read(), global_scale=global_scale)


def layer_of(held: Holding, scheme: Scheme, config: Config) -> Layer:
    """In its tool's layout for the scheme; or a plain `Layer`, if its weight has none of that layout's dtypes."""
    if (spec := scheme.weight) is None:
        return Layer(held, scheme, config)
    kind: type[Quantized] = {"gguf": Gguf, "nf4": Nf4, "affine": Affine}.get(spec.family, Floats)
    if spec.family.startswith("int"):
        is_quarks = config.method == "quark" and (spec.family, spec.granularity) == ("int4", "group")
        by_input = config.method == "awq" or (is_quarks and held.tensors["weight"].dtype == "int32")
        kind = Gptq if config.method == "gptq" else Awq if by_input else Integers
    if kind is Nf4 and (state := Nf4.state_of(held)):
        scheme = Scheme(replace(spec, group_size=state["blocksize"]))
    return (kind if held.tensors["weight"].dtype in kind.dtypes(spec) else Layer)(held, scheme, config)
