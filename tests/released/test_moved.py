"""Whatever has moved since the release is still importable under its old name."""

import importlib
import pickle
import re
from pathlib import Path

from released import pins

from conformance._released.homes import HOMES

MODULES = {name: names for name, names in pins.stored("modules").items() if not name.endswith("__main__")}
PACKAGE = Path(__file__).parents[2] / "conformance"

# Internal names that were not moved but removed, because a signature, a family or the engine does their work.
REMOVED = {
    "bench.copies": "copies_to_judge",
    "bench.driver": "run_once",
    "bench.sample": "Axis Sample build_sample",
    "bench.work": "flop_ceiling",
    "certify.executing": "Job execute",
    "checks.diagnosis": "AMBIGUOUS falls_short is_gross",
    "models.check": "find_flaws",
    "models.plan": "locate_case",
    "ops.attention": "OPS",
    "ops.attention.inputs": "DEFAULT_SCALE HUGE PATTERNS QK_SIZE V_SIZE assemble",
    "ops.attention.prefill": "AXES",
    "ops.awq.layers": "DTYPE GROUP_SIZE Layer hypotheses objections quantized",
    "ops.awq.moe_inputs": "HUGE W13 W2",
    "ops.awq.routing": "EXPERTS ROUTING TOPK objections",
    "ops.awq.single": "NAMES",
    "ops.common.decoder": "Decoder",
    "ops.common.huge": "Huge",
    "ops.common.scaled_product": "DIMENSIONS dropped_factors elements expected_product patterns",
    "ops.gguf.blocks": "QTYPE dimensions_of objections weights_of",
    "ops.integer.quant": "GROUP_SIZE INT4_FORMAT SHAPE whole_groups",
    "ops.models": "LAYER_KERNELS",
    "ops.mx.dequant": "misread_packing",
    "ops.mx.inputs": "FORMAT scale_edges scaled_groups scaled_groups_values whole_blocks",
    "plugin.messages": "Earlier",
    "references.checkpoint.flaws": "layer_value_flaws",
    "references.checkpoint.reader": "scalar",
    "references.numpy.attention": "tiles",
    "references.numpy.nvfp4": "BLOCK",
    "running.foreground": "Examined",
    "sources.headers": "Header",
    "verdict.looser": "looser_declaration",
    "worker.tensors": "integers_of",
}


def is_internal(module, name):
    """The catalogue's interface is its kernels' names, and that of the command line is its flags."""
    return (
        module.startswith("selfcheck.catalogue.")
        or (module.startswith("cli.") and name == "register")
        or name in REMOVED.get(module, "").split()
    )


def test_every_module_imports_and_has_its_names():
    missing = [
        f"{module}:{name}"
        for module, names in MODULES.items()
        for found in [importlib.import_module(module)]
        for name in names
        if not hasattr(found, name) and not is_internal(module.removeprefix("conformance."), name)
    ]
    assert missing == []


def test_an_old_name_is_the_same_object_as_the_new_one():
    from conformance.cases.case import Case
    from conformance.op.base import Op
    from conformance.selfcheck.kernels.wrappers import wrapping

    assert importlib.import_module("conformance.ops.base").Op is Op
    assert importlib.import_module("conformance.selfcheck.catalogue.huge").wrapping is wrapping
    assert pickle.loads(b"cconformance.suite.case\nCase\n.") is Case


def test_the_package_itself_imports_no_old_name():
    old = re.compile(rf"(?:from|import) conformance\.(?:{'|'.join(map(re.escape, HOMES))})\b")
    assert [str(file) for file in PACKAGE.rglob("*.py") if old.search(file.read_text())] == []
