"""`int4_dequant`: groups of 4-bit integers to a matrix."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from conformance.bounds.sums import Weights
from conformance.formats import Array
from conformance.formats.dtypes import store
from conformance.formats.groups import Groups
from conformance.op.base import Hypothesis, Pattern, Problem, Rng, Stored
from conformance.op.calls import Arguments, Outputs
from conformance.op.params import OUT_DTYPE, Params
from conformance.ops.common import data
from conformance.ops.common.decoder import Decoder
from conformance.ops.integer.quant import GROUP_SIZE, INT4_FORMAT, SHAPE, whole_groups
from conformance.references.numpy import integer
from conformance.references.numpy.integer import INT4_FORMATS


def _groups(p: Params) -> Groups:
    return Groups((p.m, p.k), 1, p.group_size)


def _every_code(p: Params, rng: Rng) -> Arguments:
    """Any codes and zero points, under scales from float16's subnormals to its overflow. Half of them are short."""
    shape = _groups(p).scale_shape
    mantissas = np.where(rng.random(shape) < 0.5, rng.uniform(1, 2, shape), 1 + rng.integers(0, 1024, shape) / 1024)
    return {
        "packed": rng.integers(0, 256, (p.m, p.k // 2), np.uint8),
        "scale": store(mantissas * data.powers_of_two(rng, shape, -22, 13), "float32"),
        "zero_point": rng.integers(0, 16, shape, np.int32) if p.format == "uint4" else None,
    }


class Int4Dequant(Decoder):
    name = "int4_dequant"
    params = (INT4_FORMAT, GROUP_SIZE, OUT_DTYPE, *SHAPE)
    arguments = ("packed", "scale", "format", "group_size", "out_dtype")
    optional = {"zero_point": "format"}
    patterns = {"every_code": Pattern(_every_code)}
    laid_out = ("packed",)
    by_row = ("packed", "scale", "zero_point")

    def needs(self, p: Params) -> list[str]:
        return ["zero_point"] if p.format == "uint4" else []

    def objections(self, p: Params, pattern: str) -> Iterator[tuple[str, str]]:
        return whole_groups(p)

    def from_tensor(self, p: Params, rng: Rng, tensor: Stored) -> Arguments:
        x = data.as_matrix(tensor, (p.m, p.k), (1, p.group_size))
        (p.m, p.k), asymmetric = x.shape, p.format == "uint4"
        codes, scale, zero_point = integer.quantize(x, _groups(p), INT4_FORMATS[p.format], asymmetric=asymmetric)
        zeros = zero_point.astype(np.int32) if asymmetric else None
        return {"packed": integer.pack_int4(codes), "scale": scale, "zero_point": zeros}

    def read_dimensions(self, arguments: Arguments) -> Mapping[str, Any]:
        m, size = arguments["packed"].shape
        return {"m": m, "k": 2 * size}

    def weights(self, problem: Problem) -> Weights:
        arguments, groups = problem.arguments, _groups(problem.params)
        scale = self.float32_scales(problem)
        values = integer.unpack_int4(arguments["packed"], INT4_FORMATS[arguments["format"]]) * scale
        if arguments["zero_point"] is None:
            return Weights(values)
        offset = groups.spread(arguments["zero_point"]) * scale
        return Weights(values - offset, offset)

    def float32_scales(self, problem: Problem) -> Array:
        return _groups(problem.params).spread(problem.values("scale"))

    def hypotheses(self, problem: Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        packed = problem.arguments["packed"]
        yield Hypothesis("nibbles swapped", problem.changed(packed=(packed << 4) | (packed >> 4)))
        if problem.params.format == "int4":
            yield Hypothesis("does not extend the sign", problem.changed(format="uint4"))
            yield Hypothesis("reads codes with an offset of 8", problem.changed(packed=packed ^ 0x88))
        else:
            yield Hypothesis("ignores the zero points", problem.changed(zero_point=None))
