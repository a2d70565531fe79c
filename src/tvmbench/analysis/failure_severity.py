"""Decides whether a failure on the new side of a comparison is absent or milder on the base."""

import itertools
import re
from collections.abc import Iterable

from tvmbench.model.capabilities import Capability
from tvmbench.model.result import CHECKS, EXECUTION_CHECKS, Fault, Finding, Result

# Summation order can move elements across the tolerance, so a smaller increase is ignored.
_MISMATCH_COUNT_FACTOR, _MAX_ERROR_FACTOR = 1.05, 2
_VIOLATION_KIND = re.compile(r"writes(?= )|has a race")
_MISMATCH_COUNT = re.compile(r"([\d,]+) of [\d,]+ elements differ")


def is_new_failure(finding: Finding, base: Result, new: Result) -> bool:
    """Return whether `finding`, which belongs to `new`, is absent from `base` or milder there."""
    check = finding.check
    # Unverified values of a base that ran have matched a TVM-based reference, so they count as
    # a pass.
    is_unknown = check in base.unverified_checks and not (check == "values" and base.correct)
    if is_unknown or check in {*base.waived} - {*new.waived}:
        return False
    if check in EXECUTION_CHECKS and _is_undefined_behaviour(finding, base, new):
        return False
    if previous := [other for other in base.findings if other.check == check]:
        if check == "bounds":
            return _has_new_violation(finding, base, new)
        return all(_is_more_severe(finding, other) for other in previous)
    if check in base.checked:
        return True
    if check not in CHECKS:  # a saved base may predate the `expect` row
        return not base.has_defect and base.metrics.get(check) != new.metrics.get(check)
    # If a defect stopped the base before this check, a known exception is not a new failure.
    return not (base.has_defect and finding.known and finding.kind is Fault.RAISED)


def _is_recorded(finding: Finding) -> bool:
    return bool(finding.known) and not finding.matches_any_symptom


def _is_undefined_behaviour(finding: Finding, base: Result, new: Result) -> bool:
    """Return whether `finding` is a run-dependent symptom of a defect that both sides have.

    That defect is nondeterminism, or a failed or unverified `bounds` check.
    """

    def has_cause(result: Result) -> bool:
        kinds = (other.kind for other in result.findings)
        return "bounds" in (*result.failed, *result.unverified) or Fault.NONDETERMINISTIC in kinds

    code_hash = base.metrics.get("code_hash")
    is_same_code = code_hash is not None and code_hash == new.metrics.get("code_hash")
    is_expected = is_same_code or _is_recorded(finding)
    return is_expected and base.has_defect and has_cause(base) and has_cause(new)


def _has_new_violation(finding: Finding, base: Result, new: Result) -> bool:
    """Return whether `new` has more `bounds` findings than `base`, or another kind of violation."""
    if finding.known and Capability.INDEX_ANALYSIS in {
        *base.missing_capabilities,
        *new.missing_capabilities,
    }:
        return False  # a guard page reports the same access with a different message
    before, after = ([f for f in side.findings if f.check == "bounds"] for side in (base, new))
    has_new_kind = not _list_violation_kinds([finding]) <= _list_violation_kinds(before)
    left_known_symptom = not finding.known and all(other.known for other in before)
    return has_new_kind or left_known_symptom or len(after) > len(before)


def _list_violation_kinds(findings: Iterable[Finding]) -> set[str]:
    lines = (line for finding in findings for line in (finding.message, *finding.evidence))
    return {kind for line in lines for kind in _VIOLATION_KIND.findall(line)}


def _is_more_severe(after: Finding, before: Finding) -> bool:
    if after.check not in CHECKS:
        return _is_further_from_expectation(after, before)
    if before.kind is Fault.RAISED and after.is_fatal:
        return True
    if after.check == "values" and _has_worse_values(after, before):
        return True
    return _has_left_known_symptom(after, before)


def _has_left_known_symptom(after: Finding, before: Finding) -> bool:
    # A saved finding may have no `summary`. In that case, compare only the messages.
    has_summaries = before.summary and after.summary
    differs = before.symptom != after.symptom if has_summaries else before.message != after.message
    return differs and bool(before.known) and not after.known


def _is_further_from_expectation(after: Finding, before: Finding) -> bool:
    if before.distance is not None and after.distance is not None:
        return after.distance > before.distance
    expected_before, expected_after = (f.message.partition(", found")[0] for f in (before, after))
    return expected_before != expected_after or _has_left_known_symptom(after, before)


def _get_mismatch_counts(finding: Finding, has_all_outputs: bool) -> tuple[int, ...]:
    """Return the mismatch count of each output if `has_all_outputs`, or else parse the message.

    Older saved results have only the count of the first mismatching output, in the message.
    """
    if has_all_outputs:
        return finding.mismatch_counts
    match = _MISMATCH_COUNT.match(finding.message)
    return (int(match[1].replace(",", "")),) if match else ()


def _has_worse_values(after: Finding, before: Finding) -> bool:
    if before.kind is Fault.WRONG_TYPE and not before.mismatch_counts:
        return False
    has_all_outputs = bool(before.mismatch_counts and after.mismatch_counts)
    counts_before, counts_after = (
        _get_mismatch_counts(f, has_all_outputs) for f in (before, after)
    )
    if not (counts_before and counts_after):  # races and missing outputs have no count
        is_same_kind = before.kind == after.kind or before.message == after.message
        return bool(counts_before or counts_after) or not is_same_kind
    pairs = itertools.zip_longest(counts_before, counts_after, fillvalue=0)
    if any(new > _MISMATCH_COUNT_FACTOR * base for base, new in pairs):
        return True
    if before.max_error is None or after.max_error is None:
        return False
    return after.max_error / _MAX_ERROR_FACTOR > before.max_error
