"""What `generate` starts from."""

from conformance.errors import InputError
from conformance.references.checkpoint.reader import Checkpoint

PROMPTS = ("Hello my name is", "Two and two make", "The river runs to", "def add(a, b):", "Yesterday it rained", "A")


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
