"""The texts that a model is given."""

from conformance.errors import InputError
from conformance.references.checkpoint.reader import Checkpoint

PROMPTS = ("Hello my name is", "Two and two make", "The river runs to", "def add(a, b):", "Yesterday it rained", "A")
# What the reference run reads to find each layer's inputs, up to that many tokens.
_PASSAGE = (
    "When the tide went out at 6:40, Mara counted 17 crabs, two gulls and a rusty anchor. "
    '"Is that all?" asked her brother, who had hoped for a whale. They walked home along the cliff.'
)
_PASSAGE_TOKENS = 40


def passage_tokens(checkpoint: Checkpoint) -> list[int]:
    """Its bytes make up for a tokenizer that gives too few."""
    spare = [byte % vocabulary_size(checkpoint) for byte in _PASSAGE.encode()]
    return [*prompt_tokens(checkpoint, _PASSAGE)[0], *spare][:_PASSAGE_TOKENS]


def vocabulary_size(checkpoint: Checkpoint) -> int:
    settings = checkpoint.settings
    embedding = checkpoint.tensors.get("token_embd.weight")
    size = (
        embedding.shape[0]
        if embedding
        else settings.get("vocab_size") or settings.get("text_config", {}).get("vocab_size")
    )
    if not isinstance(size, int) or size < 1:
        raise InputError(f"{checkpoint.path}: the config has no vocab_size")
    return size


def prompt_tokens(checkpoint: Checkpoint, first: str | None = None) -> list[list[int]]:
    """The prompts, with `first` in place of the first. Without a `tokenizer.json`, their bytes are the tokens."""
    import tokenizers

    texts, file = [first or PROMPTS[0], *PROMPTS[1:]], checkpoint.path / "tokenizer.json"
    prompts = [list(text.encode()) for text in texts]
    if file.is_file():
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:
            raise InputError(f"{file}: this is no tokenizer ({error})") from None
        prompts = [tokenizer.encode(text).ids or raw for text, raw in zip(texts, prompts, strict=True)]
    return [[token % vocabulary_size(checkpoint) for token in prompt] for prompt in prompts]
