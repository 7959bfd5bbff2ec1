"""Which tensors belong together, by their names. A stack of matrices is taken apart."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from conformance.formats import FLOAT_DTYPES
from conformance.references.checkpoint.configs import EMBEDDING
from conformance.references.checkpoint.tensors import Tensor

# The last part of a tensor's name, and what it is to its layer.
ROLES = {
    "weight": "weight", "qweight": "weight", "weight_packed": "weight",
    "weight_scale": "scale", "weight_scale_inv": "scale", "scale_inv": "scale", "scale": "scale", "absmax": "scale",
    "scales": "scale",
    "weight_zero_point": "zero", "qzeros": "zero", "biases": "offset",
    "weight_g_idx": "group_index", "g_idx": "group_index",
    "weight_scale_2": "global_scale", "weight_global_scale": "global_scale",
    "input_scale": "input_scale", "act_scale": "input_scale", "activation_scale": "input_scale",
    "input_scale_2": "input_scale", "input_global_scale": "input_scale", "input_zero_point": "input_zero",
    "weight_shape": "shape", "quant_state": "state", "quant_map": "table",
    "nested_absmax": "nested_scale", "nested_quant_map": "nested_table",
}  # fmt: skip
FLOATS = (*FLOAT_DTYPES, "float64")
# They lie beside a layer's tensors, and have no bearing on its weights.
_BYSTANDER = re.compile(r"bias|e_score_correction_bias|(output|[qkv])_(scale|zero_point|bias)")
_BITSANDBYTES = re.compile(r"(.+)\.weight\.(absmax|quant_map|nested_absmax|nested_quant_map|quant_state)(\..+)?")
_STACK = re.compile(r"(.+\.experts\.(?:gate_up|down|gate|up)_proj)(?:_(\w+))?")
_ROTATION = re.compile(r"_(input|output)$")
_EXPERTS = re.compile(r"_exps$|\.(experts|switch_mlp)\.")


@dataclass
class Holding:
    """The tensors of one module.

    Attributes:
        tensors: By their values in `ROLES`. One matrix of a stack also has its `bias` here.
        strangers: Those whose meaning is unknown.
        stack: The name of the stack that it is one matrix of.
        transposed: Its weight is stored as `[K,N]`.
    """

    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    bystanders: dict[str, Tensor] = field(default_factory=dict)
    strangers: list[Tensor] = field(default_factory=list)
    stack: str = ""
    transposed: bool = False

    @property
    def is_quantized(self) -> bool:
        return "weight" in self.tensors and self.tensors["weight"].dtype not in FLOATS

    @property
    def is_matrix(self) -> bool:
        """A linear layer, a quantized embedding, or a stack of either."""
        axes = len(self.tensors["weight"].shape) if "weight" in self.tensors else 0
        if self.is_quantized:
            return axes in (2, 3)
        return not EMBEDDING.search(self.name) if axes == 2 else axes == 3 and bool(_EXPERTS.search(self.name))


def _owner_and_leaf(tensor: Tensor) -> tuple[str, str]:
    if match := _BITSANDBYTES.fullmatch(tensor.name) or _STACK.fullmatch(tensor.name):
        return match[1], match[2] or "weight"
    owner, _, leaf = tensor.name.rpartition(".")
    return owner, leaf


def holdings(tensors: Mapping[str, Tensor]) -> dict[str, Holding]:
    found: dict[str, Holding] = {}
    for tensor in tensors.values():
        owner, leaf = _owner_and_leaf(tensor)
        held = found.setdefault(owner, Holding(owner))
        if leaf == "blocks" and len(tensor.shape) == 4:  # gpt-oss gives each block of a row an axis
            tensor, leaf = replace(tensor, shape=(*tensor.shape[:2], tensor.shape[2] * tensor.shape[3])), "weight"
        if leaf in ROLES and ROLES[leaf] not in held.tensors:
            held.tensors[ROLES[leaf]] = tensor
        elif _BYSTANDER.fullmatch(leaf):
            held.bystanders[leaf] = tensor
        else:
            held.strangers.append(tensor)
    for held in found.values():
        if not held.is_quantized and "scale" in held.tensors and held.tensors["scale"].name.endswith(".scale"):
            held.bystanders["scale"] = held.tensors.pop("scale")  # as many a norm calls its weight
        held.transposed = _is_by_input(held.name.rpartition(".")[0], found)
    for held in [held for held in found.values() if not held.is_quantized and not _ROTATION.search(held.name)]:
        inside = [(tensor, r"\.") for tensor in held.tensors.values()] + [(each, r"[._]") for each in held.strangers]
        for tensor, separator in inside:  # such as `q_proj.lora.weight` and `q_proj_scale`
            prefixes = (found.get(tensor.name[: end.start()]) for end in re.finditer(separator, tensor.name))
            if outer := next((each for each in prefixes if each and each.is_quantized), None):
                outer.strangers.append(tensor)
    return found


def _is_by_input(experts: str, found: Mapping[str, Holding]) -> bool:
    """Whether the stacks are `[E,K,N]`. Only one way round do the two products fit each other."""
    both = [found.get(f"{experts}.{leaf}", Holding("")).tensors.get("weight") for leaf in ("gate_up_proj", "down_proj")]
    first, second = (tensor.shape if tensor else () for tensor in both)
    return len(first) == len(second) == 3 and (first[1], first[2]) == (second[2], 2 * second[1])


def matrices(held: Holding) -> Iterator[Holding]:
    """Itself, or else each matrix of its stack: `experts.0.down_proj`, or in GGUF's way `ffn_down_exps.0`."""
    shape = held.tensors["weight"].shape
    if len(shape) == 2:
        yield held
        return
    parent, _, leaf = held.name.rpartition(".")
    parts = held.tensors | {role: tensor for role, tensor in held.bystanders.items() if role == "bias"}
    for index in range(shape[0] * all(shape)):
        name = f"{parent}.{index}.{leaf}" if parent.endswith(("experts", "switch_mlp")) else f"{held.name}.{index}"
        own = {role: _part(tensor, index, shape[0]) for role, tensor in parts.items()}
        yield replace(held, name=name, tensors=own, stack=held.name)


def _part(tensor: Tensor, index: int, count: int) -> Tensor:
    """All matrices share a tensor that has no axis for them."""
    if tensor.shape[:1] != (count,):
        return tensor
    offset = tensor.offset + index * (tensor.nbytes // count)
    return replace(tensor, name=f"{tensor.name}[{index}]", offset=offset, shape=tensor.shape[1:])
