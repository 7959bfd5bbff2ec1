"""`grouped_scaled_mm`: each group of rows against its own expert's weights, both in 8 bits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from conformance.api import Numerics
from conformance.bounds import Estimate, Expected, Weights
from conformance.files.tensors import Stored
from conformance.formats import Array
from conformance.op import Arguments, Hypothesis, Outputs, Pattern, Problem, Rebatch, Relation, Rng
from conformance.op.signature import Objections, Operand, Tensor, Tensors, axis, choice, count, flag, split
from conformance.ops import data, served
from conformance.ops.matmul.fp8 import ByteOperands, ScaledMm
from conformance.ops.matmul.model import expected_result
from conformance.ops.matmul.scaled import ScaledProduct, encoded, real_operands, scaled_product, shared_error


class GroupedSignature(ByteOperands, append=True):
    """Expert e's rows end at `offsets[e]`. They start where the last one's end or, if `masked`, at 0 in its own `a`."""

    experts: int = axis(4, label="e", most=515)
    masked: bool | None = flag(claimable=True, exclusive=True)
    align: int | None = count(claimable=True, exclusive=True, tries=(128,))
    routing: str | None = choice(("skewed",), None, claimable=False)

    @property
    def a(self) -> Operand:
        return replace(super().a, zero_point="", stack="experts" if self.masked else None)

    @property
    def b(self) -> Operand:
        return replace(super().b, stack="experts")

    def inputs(self) -> Tensors:
        return {**super().inputs(), "offsets": Tensor("int32", "experts", splits="m")}

    def outputs(self) -> Tensors:
        rows = split("m", self.align or 1, times=self.align or 1, unit="align")
        return {"output": Tensor(self.out_dtype, *["experts"] * bool(self.masked), rows, "n")}

    def rules(self) -> Objections:
        if self.masked and self.align:
            yield "align", "align goes with groups that follow each other, and not with masked"

    def flops(self) -> int:
        return super().flops() * (self.experts if self.masked else 1)

    def independent(self) -> dict[str, int]:
        return {"n": max(super().independent()["n"] // self.experts, 16)}

    @property
    def has_padding(self) -> bool:
        return True

    def spans(self, offsets: Array) -> Iterator[tuple[int, tuple[int | slice, ...]]]:
        """Each expert that has rows, with their index in the output."""
        for expert, end in enumerate(offsets.tolist()):
            start = 0 if self.masked or not expert else int(offsets[expert - 1])
            if end > start:
                yield expert, (expert, slice(end)) if self.masked else (slice(start, end),)

    def unused(self, offsets: Array) -> Array:
        """The rows of no group."""
        return np.asarray(np.arange(self.m) >= (offsets[:, None] if self.masked else offsets[-1]))


_Problem = Problem[GroupedSignature]


def _offsets(p: GroupedSignature, rng: Rng, *, full: bool) -> Array:
    """Some groups are empty, and unless `full` some rows are left over."""
    shares = rng.random(p.experts) ** (8 if p.routing else 1)
    shares[rng.permutation(p.experts)[: (p.experts + 1) // 3 if p.experts > 2 else 0]] = 0
    if p.masked:
        return np.ceil(p.m * np.where(full, 1, shares / shares.max())).astype(np.int32)
    units = p.m // (p.align or 1)
    used = units if full or rng.random() < 0.5 else units - units // 5
    return (np.cumsum(rng.multinomial(used, shares / shares.sum())) * (p.align or 1)).astype(np.int32)


def _grouped(p: GroupedSignature, rng: Rng, each: Sequence[Arguments], *, full: bool = False) -> Arguments:
    """From a plain product for each expert."""
    stacked = ("a", "a_scale", "b", "b_scale")[0 if p.masked else 2 :]
    arguments = {
        name: np.stack([call[name] for call in each]) if name in stacked else each[0][name] for name in each[0]
    }
    arguments["offsets"] = _offsets(p, rng, full=full)
    unused = p.unused(arguments["offsets"])
    arguments["a"][unused] = data.poison((p.k,), arguments["a"].dtype)
    if p.granularity != "tensor":
        arguments["a_scale"][unused] = np.nan
    return arguments


def _one(p: GroupedSignature, expert: int) -> GroupedSignature:
    """Only the first has tokens, unless each has its own."""
    return p if p.masked or not expert else p.changed(m=0)


def _pattern(name: str, plain: Pattern) -> Pattern:
    def build(p: GroupedSignature, rng: Rng) -> Arguments:
        each = [plain.first_call(_one(p, expert), rng) for expert in range(p.experts)]
        return _grouped(p, rng, each, full=name == "cancelling" or p.layout == "far")

    return replace(plain, build=build)


class GroupedScaledMm(ScaledProduct[GroupedSignature]):
    name = "grouped_scaled_mm"
    since = 2
    signature = GroupedSignature
    patterns = {name: _pattern(name, each) for name, each in ScaledMm.patterns.items() if name != "joint_extremes"}
    relaxations = {
        name: values for name, values in ScaledMm.relaxations.items() if not name.startswith(("bias", "off"))
    }
    runs_layers = False

    def served(self) -> Sequence[Mapping[str, int]]:
        """An eighth of the experts, whole, as under expert parallelism."""
        mixtures = dict.fromkeys(model for model, _ in served.mixtures())
        return [
            {"n": n, "k": k, "experts": model.experts // 8}
            for model in mixtures
            for n, k in ((2 * model.expert_width, model.hidden), (model.hidden, model.expert_width))
        ]

    def from_tensor(self, p: GroupedSignature, rng: Rng, tensor: Stored) -> Arguments:
        operands = real_operands(p, rng, tensor)
        rolled = (
            replace(operands, b=np.roll(operands.b, expert, 0) * data.signs(rng, 1)) for expert in range(p.experts)
        )
        return _grouped(p, rng, [encoded(p, rng, each) for each in rolled])

    def with_terms(self, problem: _Problem, terms: Array) -> _Problem:
        """In every group, if each has rows of its own."""
        flat, p = super().with_terms(problem, terms).arguments, problem.params
        return problem.changed(
            **{name: np.stack([flat[name]] * p.experts) if p.masked else flat[name] for name in ("a", "a_scale")}
        )

    def judged(self, problem: _Problem, outputs: Outputs) -> Outputs:
        output = outputs[0].copy()
        output[problem.params.unused(problem.arguments["offsets"])] = 0
        return (output,)

    def expect(self, problem: _Problem, numerics: Numerics) -> Expected:
        p, arguments, arithmetic = problem.params, problem.arguments, problem.arithmetic(numerics)
        parts = np.zeros((3, *p.output_tensors["output"].shape(p.size_of)))
        for expert, rows in p.spans(arguments["offsets"]):
            a = p.a.weights(arguments, expert) if p.masked else problem.weights(p.a)
            estimate = scaled_product(arithmetic, Weights(a.value[rows[-1]]), p.b.weights(arguments, expert))
            for whole, part in zip(parts, (estimate.value, *estimate.errors), strict=True):
                whole[rows] = part
        axes, free = ("expert", "row", "column")[not p.masked :], p.unused(arguments["offsets"])[..., None]
        return expected_result(arithmetic, Estimate(*parts), p.out_dtype, axes, shared_error(arithmetic), free)

    def relations(self, problem: Problem, rng: Rng) -> Iterator[Relation]:
        return iter(())

    def rebatched(self, problem: _Problem, rng: Rng, size: int) -> Rebatch | None:
        """Each row stays in its group. Groups that are masked or aligned keep their sizes."""
        p, offsets = problem.params, problem.arguments["offsets"]
        if p.masked or p.align or not offsets[-1]:
            return None
        picks = np.sort(rng.integers(0, offsets[-1], size))
        rows = ("a",) if p.granularity == "tensor" else ("a", "a_scale")
        taken = {name: problem.arguments[name][picks] for name in rows}
        return Rebatch.of(
            problem, "m", picks, taken | {"offsets": np.searchsorted(picks, offsets).astype(np.int32)}, m=size
        )

    def hypotheses(self, problem: _Problem, outputs: Outputs) -> Iterator[Hypothesis]:
        arguments, offsets = problem.arguments, problem.arguments["offsets"]
        has_rows = (offsets if problem.params.masked else np.diff(offsets, prepend=0)) > 0
        sources = {
            "the first expert": np.zeros(len(offsets), int),
            "the next expert": np.arange(1, len(offsets) + 1) % len(offsets),
            "another expert after an empty group": np.maximum(np.cumsum(has_rows) - 1, 0),
        }
        for whose, experts in sources.items():
            for what, names in (("weights", ("b", "b_scale")), ("b_scale", ("b_scale",))):
                yield Hypothesis(
                    f"takes {what} from {whose}", problem.changed(**{name: arguments[name][experts] for name in names})
                )
        for name in ("a_scale", "b_scale"):
            yield Hypothesis(f"ignores {name}", problem.changed(**{name: np.ones_like(arguments[name])}))

    def labels(self, problem: _Problem) -> Mapping[str, Array]:
        p = problem.params
        owners = np.searchsorted(problem.arguments["offsets"], np.arange(p.m), side="right")
        return {} if p.masked else {"expert": owners == np.arange(p.experts)[:, None]}


OPS = [GroupedScaledMm()]
