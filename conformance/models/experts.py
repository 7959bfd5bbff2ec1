"""Which of a checkpoint's layers are the routed experts of one mixture."""

import re
from collections import defaultdict

from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.reader import Checkpoint

_PLACES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": 2, "w2": 2, "gate_up_proj": -1}
_EXPERT = re.compile(rf"(.+\.(?:experts|switch_mlp))\.(\d+)\.({'|'.join(_PLACES)})")


def expert_stacks(checkpoint: Checkpoint) -> dict[str, list[list[Layer]]]:
    """For each mixture, every whole expert: its gate, up and down, or its gate and up in one and its down."""
    found: dict[str, dict[int, dict[int, Layer]]] = defaultdict(lambda: defaultdict(dict))
    for name, layer in checkpoint.layers.items():
        if match := _EXPERT.fullmatch(name):
            found[match[1]][int(match[2])][_PLACES[match[3]]] = layer
    stacks = {
        name: [
            [parts[place] for place in sorted(parts)]
            for parts in experts.values()
            if sorted(parts) in ([0, 1, 2], [-1, 2])
        ]
        for name, experts in found.items()
    }
    return {name: experts for name, experts in stacks.items() if experts}


def gguf_stacks(checkpoint: Checkpoint) -> list[list[list[Layer]]]:
    """llama.cpp multiplies by one stack at a time, so each of these experts is one layer."""
    found: dict[str, list[list[Layer]]] = defaultdict(list)
    for layer in checkpoint.layers.values():
        if layer.held.stack.endswith("_exps"):
            found[layer.held.stack].append([layer])
    return list(found.values())
