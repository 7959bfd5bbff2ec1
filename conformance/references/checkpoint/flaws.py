"""Where a checkpoint's names, types and shapes contradict its config, or are not understood. No weight is read."""

import re
from collections import defaultdict
from collections.abc import Iterator

from conformance.references.checkpoint.holdings import FLOATS, Holding
from conformance.references.checkpoint.layers import Layer
from conformance.references.checkpoint.reader import DECODER, Checkpoint
from conformance.references.checkpoint.remarks import Flaw, Gap, Remark, doubted
from conformance.references.checkpoint.values import value_remarks

# Those whose blocks are all alike, with layers of the sizes that their names suggest.
_PLAIN_MODELS = ("llama", "mistral", "qwen2", "qwen3")
# Others may feed a layer something else than the hidden state, as a draft model or a latent mixture does.
_USUAL_MODELS = re.compile(r"llama|mi[sx]tral|qwen[23]|deepseek_v[23]|gpt_oss|gemma[23]?(_text)?$|phi3|glm4")
_PROJECTION = re.compile(r"(_proj|\.w\d|\.attn_[qkv])$")
# Whole numbers that are no weights, and the zero points of an FP8 cache, which are zero.
_BUFFERS = re.compile(r"(position_ids|num_batches_tracked|tid2eid|\.attn\.bias|[qkv]_zero_point|^d2t|^t2d)$")


def header_remarks(checkpoint: Checkpoint) -> Iterator[Remark]:
    config = checkpoint.config
    yield from (Gap(f"{checkpoint.path}: {part} of the config is not understood") for part in config.unknown)
    if config.cache and (config.cache.family != "fp8" or config.cache.granularity not in ("tensor", "head")):
        yield Gap(f"{checkpoint.path}: the KV cache is {config.cache}; one in FP8, by tensor or by head, is covered")
    for layer in checkpoint.layers.values():
        yield from layer.remarks or _size_flaws(checkpoint, layer)
    doubt = f"{config.unknown[0]} may explain that" if config.unknown else ""
    loose = [remark for held in checkpoint.holdings.values() for remark in _loose_tensors(held)]
    if unread := [remark for remark in loose if isinstance(remark, Gap)]:
        doubt = f"the unknown tensors of {unread[0].layer} may explain that"
    whole = (*_cache_remarks(checkpoint), *_depth_flaws(checkpoint), *_missing_layers(checkpoint))
    yield from (doubted(remark, doubt) for remark in (*loose, *whole))


def header_flaws(checkpoint: Checkpoint) -> Iterator[Flaw]:
    return (remark for remark in header_remarks(checkpoint) if isinstance(remark, Flaw))


def value_flaws(checkpoint: Checkpoint) -> Iterator[Flaw]:
    return (remark for remark in value_remarks(checkpoint) if isinstance(remark, Flaw))


def _loose_tensors(held: Holding) -> Iterator[Remark]:
    """Those that are in no layer."""
    weight, tensors = held.tensors.get("weight"), [*held.bystanders.values()]
    if not held.is_matrix:
        tensors += held.tensors.values()
    if not (held.is_matrix and held.is_quantized):
        tensors += held.strangers
    if weight and weight.name.endswith(".qweight") and weight.dtype in FLOATS:
        yield Flaw.of(weight, f"is {weight.dtype}, so loaders will look for it as `weight`")
    if "scale" in held.tensors and not weight and not held.strangers:
        yield Flaw.of(held.tensors["scale"], f"is a scale, but {held.name}.weight is missing")
        return
    is_unknown = not held.is_matrix and bool(held.tensors.keys() - {"weight", "input_scale"})
    for tensor in tensors:
        if (tensor.dtype not in FLOATS and not _BUFFERS.search(tensor.name)) or (is_unknown and tensor is not weight):
            yield Gap.of(tensor, f"is {tensor.qtype or tensor.dtype} of {list(tensor.shape)}, in no known layout")


def _size_flaws(checkpoint: Checkpoint, layer: Layer) -> Iterator[Remark]:
    settings = {key: value for key, value in checkpoint.settings.items() if isinstance(value, int) and value > 0}
    kind = str(checkpoint.settings.get("model_type"))
    is_usual = _USUAL_MODELS.match(kind) and "draft_vocab_size" not in settings and not layer.held.stack
    if "hidden_size" not in settings or not DECODER.match(layer.name) or not is_usual:
        return
    hidden, leaf = settings["hidden_size"], layer.name.rpartition(".")[2]
    sizes = []
    if leaf in ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj"):
        sizes.append(("hidden_size", "inputs", hidden))
    if leaf in ("o_proj", "down_proj"):
        sizes.append(("hidden_size", "outputs", hidden))
    if kind in _PLAIN_MODELS:
        if leaf in ("gate_proj", "up_proj") and "intermediate_size" in settings:
            sizes.append(("intermediate_size", "outputs", settings["intermediate_size"]))
        if leaf in ("k_proj", "v_proj") and {"num_attention_heads", "num_key_value_heads"} <= settings.keys():
            head = settings.get("head_dim", hidden // settings["num_attention_heads"])
            sizes.append(("num_key_value_heads", "outputs", settings["num_key_value_heads"] * head))
    for key, side, size in sizes:
        if (found := layer.shape[side == "inputs"]) != size:
            flaw = layer.flaw("weight", f"has {found} {side}, but the config's {key} calls for {size}")
            yield doubted(flaw, "".join(f"{part} may explain that" for part in checkpoint.config.unknown[:1]))


def _cache_remarks(checkpoint: Checkpoint) -> Iterator[Remark]:
    cache, heads = checkpoint.config.cache, checkpoint.settings.get("num_key_value_heads")
    depth = checkpoint.settings.get("num_hidden_layers")
    for owner in checkpoint.attention_modules if (cache and cache.static) or checkpoint.kv_tensors else ():
        held, block = checkpoint.kv_tensors.get(owner, {}), DECODER.match(f"{owner}.")
        is_draft = block and isinstance(depth, int) and int(block[1]) >= depth
        # Quark stores the k scale alone where k and v share it.
        if len(held) < 2 and not is_draft and not any(t.name.endswith("k_proj.output_scale") for t in held.values()):
            side = "v" if "k" in held else "k"
            yield Flaw(f"{checkpoint.path}: {owner}.{side}_scale is missing for the KV cache", owner)
    for tensor in dict.fromkeys(tensor for held in checkpoint.kv_tensors.values() for tensor in held.values()):
        shape = f"has the shape {list(tensor.shape)}"
        if tensor.dtype not in FLOATS:
            yield Gap.of(tensor, f"is {tensor.dtype}, which is no known type of scale")
        elif cache and cache.granularity == "head":
            if isinstance(heads, int) and tensor.size not in (heads, 1):
                yield Flaw.of(tensor, f"{shape}, but there are {heads} heads")
        elif tensor.size != 1:
            yield (Flaw if cache and cache.granularity == "tensor" else Gap).of(tensor, f"{shape}, and not one number")


def _depth_flaws(checkpoint: Checkpoint) -> Iterator[Flaw]:
    """Blocks that predict further tokens may be there or not. GGUF counts them among the others."""
    settings, kind = checkpoint.settings, checkpoint.settings.get("general.architecture")
    depth = settings.get("num_hidden_layers") or settings.get(f"{kind}.block_count")
    blocks = {int(match[1]) for name in checkpoint.tensors if (match := DECODER.match(name))}
    if isinstance(depth, int) and blocks:
        counts = (count for key, count in settings.items() if re.search("nextn|mtp", key) and isinstance(count, int))
        further = max(counts, default=0)
        least, most = (depth - further, depth) if kind else (depth, depth + further)
        if len({block for block in blocks if block < least}) < least or max(blocks) >= most:
            yield Flaw(f"{checkpoint.path}: the config has {depth} decoder layers, but the tensors have {len(blocks)}")


def _missing_layers(checkpoint: Checkpoint) -> Iterator[Flaw]:
    """Those that other blocks of a plain model have, or other experts of the same mixture."""
    kind = checkpoint.settings.get("model_type") or checkpoint.settings.get("general.architecture")
    is_plain = kind in _PLAIN_MODELS and not any(".experts." in name for name in checkpoint.holdings)
    pattern = re.compile(r"(.*?(?:layers|blk)\.)(\d+)(\..+)" if is_plain else r"(.*\.experts\.)(\d+)(\..+)")
    peers: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in filter(DECODER.match, checkpoint.holdings):
        if match := pattern.fullmatch(name):
            peers[match[1]][int(match[2])].add(match[3])
    for stem, members in peers.items():
        wanted = set(filter(_PROJECTION.search, set[str]().union(*members.values())))
        for number in sorted({*members, *range(len(members) * (not is_plain))}):
            for leaf in sorted(wanted - members.get(number, set())):
                yield Flaw(f"{checkpoint.path}: {stem}{number}{leaf} is missing, though its peers have one")
