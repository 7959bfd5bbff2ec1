"""What an edition asks of a backend's claims. The issuer runs this plan, and the verifier holds a bundle to it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from conformance.cases import BackendInfo, Method
from conformance.certify.edition import Edition, Entry
from conformance.reports.records import recorded_method


@dataclass(frozen=True)
class Duty:
    """One case on one method; or on none, with the reason that it is not claimed."""

    entry: Entry
    method: Method | None
    unsupported: str = ""

    @property
    def key(self) -> tuple[str, str]:
        return self.entry.id, self.method.name if self.method else ""


def main_plan(edition: Edition, backend: BackendInfo) -> list[Duty]:
    """Every case of the edition, under seed 0. Model ops are left out for a backend that has none of its own."""
    idle = set(edition.rules.model_ops) - {method.op for method in backend.methods}
    duties: list[Duty] = []
    for entry in edition.cases:
        if entry.op not in idle:
            methods, reason = backend.claiming(entry.op, entry.params)
            duties += [Duty(entry, method) for method in methods] or [Duty(entry, None, reason)]
    return duties


def fresh_plan(edition: Edition, duties: list[Duty]) -> list[Duty]:
    """What is run again under each fresh seed: each method's quick cases, and others if those are few."""
    by_method: dict[int, list[Duty]] = defaultdict(list)
    for duty in duties:
        if duty.method is not None and not duty.entry.optional:
            by_method[duty.method.key].append(duty)
    chosen = []
    for own in by_method.values():
        count = max(sum(duty.entry.quick for duty in own), edition.rules.fresh_cases)
        chosen += sorted(own, key=lambda duty: not duty.entry.quick)[:count]
    return sorted(chosen, key=lambda duty: duty.key)


def recorded_backend(name: str, described: Mapping[str, Any]) -> BackendInfo:
    """A backend's claims, as a results file records them."""
    methods = tuple(recorded_method(key, method) for key, method in enumerate(described["methods"]))
    return BackendInfo(
        str(described["spec"]), name, methods, str(described["device"]), staged=bool(described["staged"])
    )
