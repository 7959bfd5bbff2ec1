"""Which tiers a set of certified methods earns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from conformance.cases import Method
from conformance.certify.edition import Edition, Entry
from conformance.certify.rules import Selector, Tier
from conformance.gating import where
from conformance.op.signature import Signature
from conformance.ops import get_op


@dataclass(frozen=True)
class Award:
    """A tier is awarded if nothing is `lacking`. `precision` is the loosest class that it rests on."""

    name: str
    title: str
    cases: int
    claimed: int
    precision: str = ""
    lacking: str = ""


def tier_cases(edition: Edition, tier: Tier) -> list[tuple[Entry, Selector]]:
    """Its cases. An optional case is in no tier, so that a tier means the same on every machine."""
    return [
        (entry, selector)
        for selector in tier.cases
        for entry in edition.cases
        if selector.takes(entry.op, entry.values)
        and not entry.optional
        and entry.values.keys().isdisjoint(edition.rules.beyond_tiers)
        and _within(selector, entry.op, entry.params)
    ]


def award_tiers(edition: Edition, certified: Iterable[Method]) -> list[Award]:
    """Every tier's outcome. A certified method has passed all the cases that it claims."""
    methods = list(certified)
    return [_award(edition, name, methods) for name in sorted(edition.rules.tiers)]


def _award(edition: Edition, name: str, methods: Sequence[Method]) -> Award:
    rules, tier = edition.rules, edition.rules.tiers[name]
    classes = {
        method.key: rules.precision_of(method.numerics, method.op)
        for method in methods
        if not method.numerics.conventions()
    }
    admitted = {key: found for key, found in classes.items() if found is not None and found <= tier.precision}
    cases, claimed = tier_cases(edition, tier), 0
    needed: set[str] = set()
    lacking = "" if cases else "the edition has no case for it"
    for entry, selector in cases:
        own = [method for method in methods if method.op == entry.op]
        claiming = _claiming(own, entry.params)
        claimed += bool(claiming)
        if lacking:
            continue
        good = [method for method in claiming if method.key in admitted]
        if not claiming:
            lacking = f"no certified method claims {entry.id}"
        elif not good and (conventions := claiming[0].numerics.conventions()):
            lacking = f"{claiming[0].name} departs from the specification: it {conventions[0]}"
        elif not good:
            lacking = f"{claiming[0].name} declares arithmetic that is looser than class {tier.precision}"
        else:
            needed.add(min(admitted[method.key] for method in good))
            for size, params in _other_sizes(entry, selector, rules.sizes) if all(m.where for m in good) else ():
                if not any(method.key in admitted for method in _claiming(own, params)):
                    lacking = f"{good[0].name} is claimed too narrowly: it leaves out {size} in {entry.id}"
                    break
    return Award(name, tier.title, len(cases), claimed, "" if lacking else max(needed), lacking)


def _claiming(methods: Sequence[Method], params: Signature) -> list[Method]:
    return [method for method in methods if method.refusal(params) is None]


def _within(selector: Selector, op: str, params: Signature) -> bool:
    return selector.where is None or where.holds(selector.where, get_op(op).dimensions(params))


def _other_sizes(entry: Entry, selector: Selector, sizes: Mapping[str, list[int]]) -> Iterator[tuple[str, Signature]]:
    """The case with one extent changed, so that a `where` cannot be fitted to the shapes of the suites."""
    for name in sorted(sizes.keys() & entry.values.keys()):
        for size in sizes[name]:
            params = entry.params
            setattr(params, name, (size,) if isinstance(entry.values[name], list | tuple) else size)
            if _within(selector, entry.op, params):
                yield f"{name} = {size}", params
