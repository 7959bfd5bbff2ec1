"""An op's signature as text, for `conformance list --signatures` and docs/ops.md."""

import itertools
import textwrap
from collections.abc import Iterator

from conformance.op import Op
from conformance.op.signature import Signature, Tensor

_WIDTH = 116


def signature_text(op: Op) -> str:
    """A dtype or a shape that hangs on the format is left out."""
    variants = list(_variants(op))

    def described(name: str, side: str) -> str:
        return name + _type([(p, getattr(p, side)[name]) for p in variants if name in getattr(p, side)])

    required, optional = ([described(name, "input_tensors") for name in names] for names in (op.arguments, op.optional))
    returned = dict.fromkeys(name for p in variants for name in p.output_tensors)
    call = ", ".join(required) + (f" | {', '.join(optional)}" if optional else "")
    lines = [
        f"{op.name}({call})",
        "  -> " + ", ".join(described(name, "output_tensors") for name in returned),
        "  claims: " + ", ".join(name for name, param in op.parameters.items() if param.claimable),
        "  where: " + ", ".join(op.dimensions(op.bind())),
    ]
    filled = (line for line in lines if not line.endswith(" "))
    return "\n".join(textwrap.fill(line, _WIDTH, subsequent_indent="    ").replace("\0", " ") for line in filled)


def _variants(op: Op) -> Iterator[Signature]:
    """Each two parameters that are no axes, at each of their values; and the same with all flags set."""
    tried: dict[str, list[object]] = {"flag": [True], "count": [2, 4], "lengths": [(1,)]}
    settings = [
        (name, value)
        for name, param in op.parameters.items()
        for value in param.choices or (() if param.from_source else tried.get(param.kind, ()))
    ]
    flags = {name: True for name, param in op.parameters.items() if param.kind == "flag"}
    pairs = itertools.combinations_with_replacement(settings, 2)
    return (op.bind(base | dict(pair)) for pair in pairs for base in ({}, flags))


def _type(uses: list[tuple[Signature, Tensor]]) -> str:
    dtypes = {tensor.dtype for _, tensor in uses}
    following = (name for name in ("dtype", "out_dtype") if all(vars(p).get(name) == each.dtype for p, each in uses))
    dtype = dtypes.pop() if len(dtypes) == 1 else next(following, "") if uses else ""
    shapes = {",".join(map(str, tensor.lengths)) for _, tensor in uses}
    shape = f"[{shapes.pop()}]" if len(shapes) == 1 else ""
    return f":\0{dtype}{shape}" if dtype else shape
