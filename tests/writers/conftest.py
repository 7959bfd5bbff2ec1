"""Tiny checkpoints from the tools that people use, each held to that tool's own dequantized weights."""

import numpy as np
import pytest

from conformance.references.checkpoint.flaws import header_remarks
from conformance.references.checkpoint.reader import open_checkpoint
from conformance.references.checkpoint.values import value_remarks

SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": False}


@pytest.fixture
def source(tmp_path):
    """The folder of a random 16-bit model, with a tokenizer."""
    transformers = pytest.importorskip("transformers")
    import tokenizers
    import torch

    def save(kind="llama", **settings):
        torch.manual_seed(0)
        config, folder = transformers.AutoConfig.for_model(kind, **SIZES | settings), tmp_path / "source"
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(256)}, unk_token="0"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1").save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def agrees(project):
    """A tool may round its dequantized weights to bfloat16, and their scales before that."""

    def check(path, theirs, *, through, flags=()):
        checkpoint = open_checkpoint(path)
        assert [*header_remarks(checkpoint), *value_remarks(checkpoint)] == []
        assert {name for name, layer in checkpoint.layers.items() if layer.scheme.weight} == set(theirs) != set()
        for name, weight in theirs.items():
            wanted = np.asarray(weight.detach().float() if hasattr(weight, "detach") else weight)
            error = np.abs(checkpoint.layers[name].read().dequantized() - wanted)
            assert float((error / np.abs(wanted).max(axis=1, keepdims=True)).max()) <= 2**-7, name
        finished = project.cli("check-model", path, "--backend=torch", *flags)
        assert (finished.returncode, through in finished.output) == (0, True), finished.output

    return check
