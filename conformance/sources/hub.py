"""Files from the Hugging Face Hub. Whatever stands in the way makes a case `unavailable`."""

from functools import cache
from pathlib import Path

from conformance.api import Unavailable

_TIMEOUT_SECONDS = 10


def download(repo: str, file: str, revision: str | None = None) -> Path:
    """The local copy of one file. A cached one is used without asking the network."""
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(repo, file, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    if reason := missing_repo(repo):
        raise Unavailable(reason)
    try:
        return Path(huggingface_hub.hf_hub_download(repo, file, revision=revision))
    except Exception as error:
        raise Unavailable(f"cannot download {file} from {repo}: {_first_line(error)}") from None


@cache
def missing_repo(repo: str) -> str | None:
    """Why the repo cannot be read, or None if it can."""
    import huggingface_hub

    try:
        huggingface_hub.model_info(repo, timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        return f"the Hub does not give {repo}: {_first_line(error)}"
    return None


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:200]
