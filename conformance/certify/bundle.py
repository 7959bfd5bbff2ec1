"""The bundle, format 1: a zip of flat files, with a manifest of their digests. It is never unpacked to disk."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import BaseModel, ValidationError

from conformance.certify.signing import Signature
from conformance.errors import InputError
from conformance.files.results import Results, parse_results, write_atomically

FORMAT = 1
MANIFEST, SIGNATURE, EDITION, CERTIFICATE = "manifest.json", "signature.json", "edition.json", "certificate.md"
MOST_BYTES, MOST_UNPACKED_BYTES, MOST_FILES = 16 << 20, 128 << 20, 16

_Model = TypeVar("_Model", bound=BaseModel)


class Refused(InputError):
    """A bundle is not what it should be. Each line of the message is a reason.

    Attributes:
        whole: It was found to hold all the results that it should, and is refused for what they show.
    """

    def __init__(self, reasons: str, *, whole: bool = False) -> None:
        super().__init__(reasons)
        self.whole = whole


class _Manifest(BaseModel):
    format: int
    sha256: dict[str, str]


@dataclass(frozen=True)
class Bundle:
    """Files that match their manifest. `signer` is the fingerprint of the key that signed it."""

    files: Mapping[str, bytes]
    signer: str | None = None

    def runs(self) -> list[Results]:
        """The run under seed 0, and then those under fresh seeds."""
        fresh = sum(name.startswith("fresh-") for name in self.files)
        names = [run_file(index) for index in range(1 + fresh)]
        for name in sorted(self.files.keys() ^ {EDITION, CERTIFICATE, *names}):
            raise Refused(
                f"it holds {name}, which is no part of a bundle" if name in self.files else f"it lacks {name}"
            )
        for name in names:
            if not self.files[name].lstrip().startswith(b"{"):  # compressed again, it would escape the bound on size
                raise Refused(f"{name} is not plain JSON")
        try:
            return [parse_results(self.files[name], name) for name in names]
        except InputError as error:
            raise Refused(str(error)) from None


def run_file(index: int) -> str:
    return f"fresh-{index}.json" if index else "results.json"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_bundle(path: Path, files: Mapping[str, bytes], key: Ed25519PrivateKey | None = None) -> None:
    digests = {name: sha256(content) for name, content in files.items()}
    members = {**files, MANIFEST: json.dumps({"format": FORMAT, "sha256": digests}, indent=1).encode()}
    if key is not None:
        members[SIGNATURE] = Signature.of(members[MANIFEST], key).model_dump_json(indent=1).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    write_atomically(path, packed.getvalue())


def read_bundle(path: Path) -> Bundle:
    """Raises `Refused` unless it is intact, and a plain `InputError` if the file cannot be opened."""
    try:
        with path.open("rb") as file:
            packed = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(packed) > MOST_BYTES:
        raise Refused(f"it is oversized: a bundle has at most {MOST_BYTES >> 20} MiB")
    files = _unpack(packed)
    if MANIFEST not in files:
        raise Refused(f"it lacks {MANIFEST}")
    listing, signature = files.pop(MANIFEST), files.pop(SIGNATURE, None)
    manifest = parse_member(_Manifest, listing, MANIFEST)
    if manifest.format != FORMAT:
        raise Refused(f"bundle format {manifest.format} is not known; this release reads {FORMAT}")
    reasons = [f"it lacks {name}, which its manifest lists" for name in manifest.sha256 if name not in files]
    for name, content in files.items():
        if name not in manifest.sha256:
            reasons.append(f"it holds {name}, which its manifest does not list")
        elif manifest.sha256[name] != sha256(content):
            reasons.append(f"{name} was edited: its digest is not the manifest's")
    signer = None if signature is None else parse_member(Signature, signature, SIGNATURE).signer(listing)
    if signature is not None and signer is None:
        reasons.append("its signature does not fit its manifest: it was edited after it was signed")
    if reasons:
        raise Refused("\n".join(reasons))
    return Bundle(files, signer)


def parse_member(model: type[_Model], content: bytes, name: str) -> _Model:
    try:
        return model.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(f"{name} cannot be read: {' '.join([*map(str, first['loc']), first['msg']])}") from None


def _unpack(packed: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            members = archive.infolist()
            if len(members) > MOST_FILES:
                raise Refused(f"it is oversized: it holds {len(members)} files, and a bundle at most {MOST_FILES}")
            if sum(member.file_size for member in members) > MOST_UNPACKED_BYTES:
                raise Refused(f"it is oversized: a bundle unpacks to at most {MOST_UNPACKED_BYTES >> 20} MiB")
            files = {}
            for member in members:
                if member.filename in files:
                    raise Refused(f"it holds {member.filename} twice")
                # Only these can be unpacked within a bound, whatever size the directory states.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise Refused(f"{member.filename} is neither stored nor deflated")
                with archive.open(member) as file:
                    files[member.filename] = file.read(member.file_size)
            return files
    except Refused:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise Refused(f"it is damaged, truncated or no zip file: {error}") from None
