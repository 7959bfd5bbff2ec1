"""From a case's `path` to files on this machine."""

import re
from pathlib import Path
from typing import Any

from conformance.api import Unavailable
from conformance.errors import InputError
from conformance.files import hub
from conformance.models import tiny
from conformance.references.checkpoint.reader import gguf_parts

REPO = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:]+))?(?::(?P<file>.+\.gguf))?")
# Data only: no pickle and no code is ever fetched.
_WANTED = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
_UNWANTED = ["*/*", "consolidated*"]


def locate(path: str, base: Path = Path()) -> Path:
    """A folder or file, relative to `base`; `tiny:NAME`; or a Hub repo, `owner/name[@revision][:file.gguf]`."""
    if path.startswith(tiny.PREFIX):
        return tiny.checkpoint(path.removeprefix(tiny.PREFIX))
    local = base / Path(path).expanduser()
    repo = REPO.fullmatch(path)
    if local.exists():
        return local.absolute()
    if not repo or local.parent.is_dir():
        raise InputError(f"{local}: there is no such file or folder")
    if repo["file"]:
        files = [hub.download(repo["repo"], name, repo["revision"]) for name in gguf_parts(repo["file"])]
        return files[0]
    return _snapshot(repo["repo"], repo["revision"])


def _snapshot(repo: str, revision: str | None) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.tqdm import tqdm

    class _Unseen(tqdm):
        """A bar over files that are all here would only break into the line of progress."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    reason = hub.missing_repo(repo)
    try:
        folder = huggingface_hub.snapshot_download(
            repo,
            revision=revision,
            allow_patterns=_WANTED,
            ignore_patterns=_UNWANTED,
            local_files_only=bool(reason),
            tqdm_class=_Unseen if hub.is_cached(repo) else None,
        )
    except Exception as error:
        raise Unavailable(reason or f"cannot download {repo}: {type(error).__name__}: {error}"[:300]) from None
    if not any(Path(folder).glob("*.safetensors")):
        advice = f"pickled weights are not read, and a GGUF file is named as in {repo}:FILE.gguf"
        raise Unavailable(reason or f"{repo} has no safetensors file; {advice}")
    return Path(folder)
