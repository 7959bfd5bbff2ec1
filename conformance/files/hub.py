"""Files from the Hugging Face Hub. Whatever stands in the way makes a case `unavailable`, and soon.

The library's own timeouts can be raised without bound by the environment, and it retries for minutes. So each
request runs in a thread that is left behind if it takes too long, and no request that failed is made again.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

from conformance.api import Unavailable

ANSWER_SECONDS, STALL_SECONDS = 10.0, 30.0

_T = TypeVar("_T")
_MEANINGS = {
    401: "it is private, gated or absent, and no token opens it",
    403: "access is refused",
    404: "there is no such repo, revision or file",
    429: "this address is rate-limited",
}
_EVERYTHING = "the Hub"
_refusals: dict[Hashable, str] = {}
_repos_found: set[str] = set()


class Absent(Unavailable):
    """The Hub has answered that there is no such thing."""


def download(repo: str, file: str, revision: str | None = None, *, afresh: bool = False) -> Path:
    """The local copy of one file. A cached one is used without asking the network, unless `afresh`."""
    import huggingface_hub as hf

    with contextlib.suppress(ValueError, OSError):  # a malformed name is explained below
        if not afresh and isinstance(cached := hf.try_to_load_from_cache(repo, file, revision=revision), str):
            return Path(cached)
    key, what = (repo, file, revision), f"{file} of {repo}"
    _ask(key, what, lambda: hf.get_hf_file_metadata(hf.hf_hub_url(repo, file, revision=revision)))
    fetch = functools.partial(hf.hf_hub_download, repo, file, revision=revision, force_download=afresh)
    return Path(str(_ask(key, what, fetch, _bytes_cached)))


def missing_repo(repo: str) -> str | None:
    """Why the Hub does not give the repo, or None if it does."""
    import huggingface_hub as hf

    try:
        if repo not in _repos_found:
            _ask(repo, repo, lambda: hf.model_info(repo))
            _repos_found.add(repo)
    except Unavailable as reason:
        return str(reason)
    return None


def is_cached(repo: str) -> bool:
    """Whether any file of the repo was on this machine when this process first asked."""
    return repo in _cached_repos()


@functools.cache
def _cached_repos() -> set[str]:
    """Read once, since a large cache takes seconds. There may be none yet, or another process may be moving a file."""
    import huggingface_hub as hf

    with contextlib.suppress(hf.CacheNotFound, OSError, ValueError):
        return {repo.repo_id for repo in hf.scan_cache_dir().repos if repo.repo_type == "model" and repo.nb_files}
    return set()


def _bytes_cached() -> int:
    """It changes while this process, or another that holds the file's lock, is downloading.

    The client's own scan leaves out unfinished files before its release 1.24, which vLLM 0.22 does not come with.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    with contextlib.suppress(OSError):
        return sum(file.lstat().st_size for file in Path(HF_HUB_CACHE).rglob("*"))
    return -1


def _ask(key: Hashable, what: str, request: Callable[[], _T], progress: Callable[[], int] | None = None) -> _T:
    if not (reason := _refusals.get(key) or _refusals.get(_EVERYTHING)):
        try:
            return _patiently(request, progress)
        except Exception as error:
            reason, is_general = _explain(error)
            _refusals[_EVERYTHING if is_general and progress is None else key] = reason
    raise (Absent if reason.endswith(_MEANINGS[404]) else Unavailable)(f"the Hub does not give {what}: {reason}")


def _patiently(request: Callable[[], _T], progress: Callable[[], int] | None) -> _T:
    future: Future[_T] = Future()

    def work() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    seconds, before = (STALL_SECONDS, progress()) if progress else (ANSWER_SECONDS, 0)
    while not wait([future], seconds).done:
        if progress is None:
            raise TimeoutError(f"it gave no answer within {seconds:g} s")
        if before == (before := progress()):
            raise TimeoutError(f"the download made no progress for {seconds:g} s")
    return future.result()


def _explain(error: BaseException) -> tuple[str, bool]:
    """The reason, and whether it would hold for any other repo too."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    causes: list[Any] = [error]
    while causes[-1].__cause__ is not None and len(causes) < 10:
        causes.append(causes[-1].__cause__)
    for cause in causes:
        if (status := getattr(getattr(cause, "response", None), "status_code", 0)) >= 400:
            meaning = _MEANINGS.get(status, "the server has a fault" if status >= 500 else "the request is refused")
            return f"HTTP {status}, {meaning}", status == 429
    if type(error) is TimeoutError:
        return str(error), True
    if isinstance(error, OfflineModeIsEnabled):
        return "offline mode is on (HF_HUB_OFFLINE), and it is not in the cache", True
    text = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:400]
    is_network = any(kind.__name__ in ("TransportError", "ConnectionError") for kind in type(error).__mro__)
    return f"it cannot be reached ({text})" if is_network else text, is_network
