"""Hold a bundle to its edition, with neither the backend nor its hardware."""

from collections.abc import Iterable
from pathlib import Path

from conformance.cases import load_cases, read_suites
from conformance.cases.fitting import Fit
from conformance.certify.assessment import Assessment, assess
from conformance.certify.bundle import CERTIFICATE, EDITION, Bundle, Refused, parse_member, sha256
from conformance.certify.certificate import write_certificate
from conformance.certify.edition import Edition, build_edition, sealed_digests
from conformance.certify.fitted import KEY, record_of, tasks_for
from conformance.errors import InputError
from conformance.files.document import Document


def verify_bundle(
    bundle: Bundle, index: Path, signer: str | None = None, fits: Iterable[Fit] | None = None
) -> Assessment:
    """What the bundle certifies. Raises `Refused` with the reasons if that is nothing.

    Args:
        bundle: As `read_bundle` gives it.
        index: The verifier's own `suites.yaml`, which says which editions there are.
        signer: The fingerprint of the key that must have signed it.
        fits: Those of the verifier's own edition; the shipped ones if None.
    """
    if signer is not None and bundle.signer != signer:
        raise Refused(f"it is signed by another key, {bundle.signer}" if bundle.signer else "it is not signed")
    runs, digest = bundle.runs(), sha256(bundle.files[EDITION])
    edition = parse_member(Edition, bundle.files[EDITION], EDITION)
    sealed = sealed_digests(index)
    if digest != sealed.get(edition.number) and digest != build_edition(load_cases(), index).digest:
        if edition.number > max(sealed, default=0):
            raise Refused(f"it is of edition {edition.number}, which is newer than this release knows")
        raise Refused(
            f"its cases and rules are not those of edition {edition.number}: {EDITION} was edited, "
            "or the bundle was issued on suites that had been changed"
        )
    try:
        assessment = assess(edition, runs)
    except InputError as error:
        raise Refused(str(error)) from None
    if edition.fitting and edition.number == Document.read(index).data["edition"]:
        due = record_of(tasks_for(edition, read_suites().fits if fits is None else fits, assessment.backend))
        if due != runs[0].environment[KEY]:
            raise Refused("its fitted cases are not those that its claims call for: one or the other was edited")
    if assessment.objections:
        raise Refused("\n".join(assessment.objections), whole=assessment.whole)
    if bundle.files[CERTIFICATE] != write_certificate(assessment, digest).encode():
        raise Refused(f"{CERTIFICATE} does not say what the results show: one or the other was edited")
    return assessment
