"""Hold results to a list of known failures."""

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from conformance.errors import suggest
from conformance.files.known_failures.files import Entry, matches_any
from conformance.files.known_failures.released import FITTED_CAUSES
from conformance.files.results import BACKEND_FAULTS, CaseResult
from conformance.files.results.symptoms import is_alike
from conformance.formats import spelling_key

_MOST_SUGGESTIONS = 5


def _spellings(pattern: str) -> set[str]:
    """A pattern in lower case, as written and with `fp16` and the like spelt as ids spell them."""
    respelt = re.sub(r"(to_)?([^-*]+)", lambda word: (word[1] or "") + spelling_key(word[2]), pattern.lower())
    return {pattern.lower(), respelt}


def _is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def has_cause(result: CaseResult, listed: str) -> bool:
    if matches_any(result.cause, [listed]) or is_alike(result.symptom, listed):
        return True
    if result.check == "exception":  # where it takes full size or an earlier call, the cause says that
        return any(matches_any(finding, [listed]) for finding in result.diagnosis)
    is_unnamed = result.check in ("elements", "noise", "gain") and not result.mechanism.startswith(result.cause)
    return is_unnamed and any(matches_any(cause, [listed]) for cause in FITTED_CAUSES)


class KnownFailures:
    """Plain ids are looked up, so that a long generated list costs nothing."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = list(entries)
        self._by_id: dict[str, list[Entry]] = defaultdict(list)
        self._by_glob: list[tuple[re.Pattern[str], Entry]] = []
        for entry in self.entries:
            spellings = sorted({spelling for pattern in entry.cases for spelling in _spellings(pattern)})
            for spelling in spellings:
                self._by_id[spelling].append(entry)
            if globs := [fnmatch.translate(spelling) for spelling in spellings if _is_glob(spelling)]:
                self._by_glob.append((re.compile("|".join(globs)), entry))

    def listing(self, case_id: str, backend: str, method: str) -> list[Entry]:
        """The entries that name this case, on whatever hardware and versions."""
        lower = case_id.lower()
        found = [*self._by_id.get(lower, ()), *(entry for glob, entry in self._by_glob if glob.match(lower))]
        return [entry for entry in found if matches_any(backend, entry.backends) and matches_any(method, entry.methods)]

    def apply(self, result: CaseResult, holds: Callable[[str], bool], *, fitted: bool = False) -> CaseResult:
        """The result as `known_failure` or `unexpected_pass`, if it is listed. `holds` judges a condition.

        A `fitted` case may pass unless it is listed by its own id.
        """
        if result.status not in ("passed", *BACKEND_FAULTS):
            return result
        entries = [entry for entry in self.listing(*result.key) if all(map(holds, entry.conditions))]
        for entry in entries:
            must_fail = not entry.may_pass and (not fitted or entry in self._by_id.get(result.id.lower(), ()))
            if result.status == "passed" and must_fail:
                cause = f"passes, but {entry.place} lists it as a known failure"
                message = f"{cause}: {entry.reason}\ntake it off the list, or narrow the entry"
                update = {"status": "unexpected_pass", "cause": cause, "message": message}
                return result.model_copy(update=update | {"observed": result.status, "known_reason": entry.reason})
            if result.status in entry.statuses and has_cause(result, entry.cause):
                update = {"status": "known_failure", "message": f"{entry.reason}\n{result.message}"}
                return result.model_copy(update=update | {"observed": result.status, "known_reason": entry.reason})
        if entries and result.status != "passed":
            note = f"{entries[0].place} lists this case, but with another status or cause than {result.symptom!r}"
            return result.model_copy(update={"message": f"{result.message}\n{note}"})
        return result

    def unmatched(self, ids: Collection[str]) -> list[tuple[str, str]]:
        """The place and the text of each pattern that matches none of `ids`."""
        lower = {case_id.lower() for case_id in ids}

        def is_used(spelling: str) -> bool:
            return spelling in lower or (
                _is_glob(spelling) and any(map(re.compile(fnmatch.translate(spelling)).match, lower))
            )

        patterns = ((place, pattern) for entry in self.entries for pattern, place in entry.cases.items())
        return [(place, pattern) for place, pattern in patterns if not any(map(is_used, _spellings(pattern)))]

    def notes(self, ids: Collection[str], methods: Mapping[str, Sequence[str]]) -> Iterator[str]:
        """What is listed in vain, given all cases' ids and each backend's methods."""
        for number, (place, pattern) in enumerate(self.unmatched(ids)):
            near = [case_id for case_id in ids if case_id[:6] == pattern[:6]] if number < _MOST_SUGGESTIONS else []
            hint = "".join(f"; did you mean {name!r}?" for name in difflib.get_close_matches(pattern, near, 1, 0.85))
            yield f"{place}: the known failure {pattern!r} matches no case{hint}"
        absent: dict[tuple[str, ...], str] = {}
        for entry in self.entries:
            own = [name for backend in methods if matches_any(backend, entry.backends) for name in methods[backend]]
            if not own:
                absent.setdefault(tuple(entry.backends), entry.place)
            elif not any(matches_any(name, entry.methods) for name in own):
                yield f"{entry.place}: there is no method {entry.methods[0]!r}; {suggest(entry.methods[0], own)}"
        for backends, place in absent.items():
            yield f"{place}: it lists failures of {', '.join(backends)}, which is not in this run"
