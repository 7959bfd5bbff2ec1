"""The readable certificate.

The verifier writes it again and compares, so for one bundle format its wording never changes.
"""

from collections import Counter
from collections.abc import Iterator

from conformance.cases import LAYOUTS
from conformance.certify.assessment import Assessment, Record
from conformance.reports.markup import code, counted, markdown, markdown_table, percent

# The parameters whose tested values are shown.
_SHOWN = ("format", "a_format", "b_format", "qtype", "granularity", "scheme", "scale_rule", "group_size", "dtype",
          "out_dtype")  # fmt: skip
_SCOPE = (
    "The backend's owner ran these cases, and this page follows from the results in the bundle. It covers the "
    "methods and values above, on this hardware and at these versions, and says nothing of speed. "
    "`conformance verify` shows that the bundle is whole and consistent; only `--rerun` shows that the backend "
    "behaves as the bundle says."
)


def write_certificate(assessment: Assessment, digest: str) -> str:
    """Markdown. `digest` is the edition's."""
    name = markdown(assessment.backend.name)
    if assessment.objections:
        reasons = "\n".join(f"- {markdown(objection)}" for objection in assessment.objections)
        parts = [f"# Not certified: {name}", _facts(assessment, digest), "## Why not", reasons]
    else:
        parts = [f"# Certificate of conformance: {name}", _facts(assessment, digest)]
        parts += [*_tiers(assessment), *_certified(assessment), *_not_certified(assessment), "## Scope", _SCOPE]
    return "\n\n".join(parts) + "\n"


def _facts(assessment: Assessment, digest: str) -> str:
    environment, described = assessment.runs[0].environment, assessment.described
    edition = assessment.edition
    lines = {
        "Hardware": described.get("hardware", "not started"),
        "Backend": ", ".join(f"{key} {value}" for key, value in described.get("description", {}).items()),
        "Host": f"{environment.get('system')}, {environment.get('cpu')}",
        "Versions": ", ".join(f"{key} {value}" for key, value in environment["versions"].items()),
        "Date": environment.get("date"),
        "Suites": f"edition {edition.number}, profile {edition.rules.profile}, SHA-256 {digest}",
        "Seeds": ", ".join(map(str, assessment.seeds)),
    }
    return "\n".join(f"- **{label}:** {markdown(text)}" for label, text in lines.items() if text)


def _tiers(assessment: Assessment) -> Iterator[str]:
    awards = assessment.awards
    rows = [[markdown(award.title), award.precision, f"{award.cases:,}"] for award in awards if not award.lacking]
    yield "## Tiers"
    yield markdown_table(["Awarded", "Precision class", "Cases"], rows) if rows else "None is awarded."
    rows = [
        [markdown(award.title), f"{award.claimed:,} of {award.cases:,}", markdown(award.lacking)]
        for award in awards
        if award.lacking and award.claimed
    ]
    if rows:
        yield markdown_table(["Not awarded", "Cases claimed", "Why"], rows)


def _certified(assessment: Assessment) -> Iterator[str]:
    rules = assessment.edition.rules
    yield "## Certified"
    for record in assessment.certified:
        method, precision = record.method, rules.precision_of(record.method.numerics, record.method.op)
        lines = {
            "Passed": f"{counted(len(record.passed), 'case')}, and {record.fresh:,} under fresh seeds; "
            f"the worst error is {percent(record.worst)} of its limit",
            "Inconclusive": f"{counted(record.inconclusive, 'case')}, where its arithmetic loses the answer"
            if record.inconclusive
            else "",
            "Tested": markdown("; ".join(_tested(record))),
            "Only where": code(method.where or ""),
            "Only the layouts": markdown(", ".join(method.layouts)) if set(method.layouts) != set(LAYOUTS) else "",
            "Arguments taken": markdown(", ".join(sorted(method.accepts))),
            "Requires": code(method.requires or ""),
            "Precision class": f"{precision}, {markdown(rules.precision_classes[precision].title)}"
            if precision
            else "none: its arithmetic is looser than every class",
            "Declared arithmetic": markdown(
                ", ".join(f"{key}={value}" for key, value in sorted(method.numerics.declared().items()))
            ),
            "Departs from the specification": markdown("; ".join(method.numerics.conventions())),
            "Padding that it reads": markdown(", ".join(f"{size} bytes after {name}" for name, size in method.padding)),
            "Returns its own workspace": "yes, which a later call overwrites" if method.returns_workspace else "",
            "Not observed": "memory and stride checks, as the backend is staged" if assessment.backend.staged else "",
            "Optional cases not run": markdown(
                "; ".join(f"{n}: {why}" for why, n in Counter(result.message for result in record.left_out).items())
            ),
        }
        yield f"### {markdown(method.op)}: {markdown(method.name)}"
        yield "\n".join(f"- **{label}:** {text}" for label, text in lines.items() if text)


def _tested(record: Record) -> Iterator[str]:
    for name in _SHOWN:
        if values := {entry.values[name] for entry in record.passed if name in entry.values}:
            yield f"{name} {', '.join(map(str, sorted(values)))}"


def _not_certified(assessment: Assessment) -> Iterator[str]:
    rows = []
    for record in assessment.records:
        if not record.certified:
            reasons = (f"{result.status}: {result.message}" for result in record.skipped + record.left_out)
            reason = next(reasons, "no case of this edition falls to it")
            rows.append([markdown(text) for text in (record.method.op, record.method.name, reason)])
    if rows:
        yield "## Not certified"
        yield markdown_table(["Op", "Method", "Why"], rows)
