"""An edition: the cases and rules that certificates are issued on, as one canonical document.

Each bundle carries its edition, and `suites.yaml` keeps the digest of every edition there has been.
A verifier can therefore trust a bundle's list of cases without having the suites of that day.
"""

import hashlib
import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from conformance.cases import PROFILES, Case, data_root
from conformance.cases.precision import Frozen
from conformance.certify.rules import Rules
from conformance.errors import InputError, suggest
from conformance.files.document import Document
from conformance.files.results import write_atomically
from conformance.gating import where
from conformance.op.signature import Signature
from conformance.ops import get_op
from conformance.references import JUDGE

_ALWAYS_INSTALLED = (JUDGE, "torch")
_HUB_CALL = re.compile(r"\bhub\s*\(")


class Entry(Frozen):
    """One case.

    Attributes:
        values: Its parameters that are set.
        optional: It needs a package, a file or hardware of its own, so it counts only where it can run.
        fitted: It was fitted to a method's claims, and is in no edition's list.
    """

    id: str
    op: str
    values: dict[str, Any]
    quick: bool = False
    optional: bool = False
    fitted: bool = False

    @property
    def params(self) -> Signature:
        """Parameters that the op has gained since are unset."""
        return get_op(self.op).signature(**dict.fromkeys(get_op(self.op).parameters) | self.values)


class Edition(Frozen):
    """`fitting` is the fingerprint of its fitted cases, if it has any."""

    number: int
    rules: Rules
    cases: list[Entry]
    fitting: str = ""

    def dump(self) -> bytes:
        """The same bytes on every machine."""
        data = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps(data, sort_keys=True, separators=(",", ":")).encode()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.dump()).hexdigest()


def index_file() -> Path:
    return data_root() / "suites.yaml"


def build_edition(cases: Iterable[Case], index: Path, *, new_ops: bool = False) -> Edition:
    """The edition that `cases` make under the file `index`. Ops that it does not list join only if `new_ops`."""
    document = Document.read(index)
    rules = document.validate(Rules, document.data.get("certification"), ("certification",))
    for name, mistake in _tier_mistakes(rules) if rules else ():
        document.complain(("certification", "tiers", name), mistake)
    document.finish()
    assert rules is not None
    ops = None if new_ops else document.data.get("ops")
    cases = (case for case in cases if ops is None or case.op_name in ops)
    entries = [_entry(case, rules) for case in cases if case.in_profile(rules.profile) and not _needs_network(case)]
    entries.sort(key=lambda entry: entry.id)
    return Edition(
        number=document.data["edition"], rules=rules, cases=entries, fitting=document.data.get("fitting", "")
    )


def _needs_network(case: Case) -> bool:
    return bool(case.source and case.source.hub) or bool(_HUB_CALL.search(case.requires or ""))


def _entry(case: Case, rules: Rules) -> Entry:
    needs_more = case.requires or case.source or case.reference not in _ALWAYS_INSTALLED
    return Entry(
        id=case.id,
        op=case.op_name,
        values={name: value for name, value in case.values.items() if value is not None},
        quick=case.profile == PROFILES[0],
        optional=bool(needs_more) or case.op_name in rules.model_ops,
    )


def _tier_mistakes(rules: Rules) -> Iterator[tuple[str, str]]:
    for name, tier in rules.tiers.items():
        if tier.precision not in rules.precision_classes:
            yield name, f"there is no class {tier.precision!r}; {suggest(tier.precision, rules.precision_classes)}"
        for selector, op_name in ((each, op) for each in tier.cases for op in each.op):
            try:
                op = get_op(op_name)
                for key, values in selector.having.items():
                    if key not in op.parameters:
                        raise InputError(f"{op.name} has no parameter {key!r}; {suggest(key, op.parameters)}")
                    if (spelt := [op.parameters[key].parse(value) for value in values]) != values:
                        raise InputError(f"write {key} as {json.dumps(spelt)}")
                where.check(selector.where or "1", op.dimensions(op.bind()))
            except InputError as error:
                yield name, str(error)


def sealed_digests(index: Path) -> dict[int, str]:
    """The digest of each edition, by its number."""
    return {int(number): str(digest) for number, digest in (Document.read(index).data.get("sealed") or {}).items()}


def seal(edition: Edition, index: Path, *, amend: bool = False) -> Edition:
    """Record `edition` in `index`. If its number is taken by other cases it gets the next, unless `amend`."""
    sealed = sealed_digests(index)
    if sealed.get(edition.number, edition.digest) != edition.digest and not amend:
        edition = edition.model_copy(update={"number": max(sealed) + 1})
    sealed[edition.number] = edition.digest
    block = "".join(f'  {number}: "{digest}"\n' for number, digest in sorted(sealed.items()))
    text = re.sub(r"(?m)^sealed:.*\n(?:  .*\n)*", "", index.read_text(encoding="utf-8"))
    text = re.sub(r"(?m)^edition:.*\n", f"edition: {edition.number}\nsealed:\n{block}", text)
    ops = textwrap.fill(
        f"ops: [{', '.join(sorted({entry.op for entry in edition.cases}))}]", 120, subsequent_indent=" "
    )
    text = re.sub(r"(?m)^ops: \[[^]]*\]", ops, text)
    text = re.sub(r"(?m)^fitting:.*", f'fitting: "{edition.fitting}"', text)
    write_atomically(index, text.encode())
    return edition
