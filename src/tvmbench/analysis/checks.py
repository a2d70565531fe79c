"""Sets a result's status by applying its case's `expect` and `known` rows."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tvmbench.case.load import is_bundled
from tvmbench.case.locate import locate_error, locate_value
from tvmbench.model.capabilities import Capability
from tvmbench.model.case import Case, Expectation, KnownFailure, RowFilter
from tvmbench.model.errors import InvalidCase
from tvmbench.model.messages import Installation
from tvmbench.model.result import CHECKS, CUDA_METRICS, Finding, Result, Status
from tvmbench.model.variant import Target, Variant
from tvmbench.releases import is_after_known_releases, list_adjacent_releases, matches_release

_NO_COPIES = Expectation("copy_kernels", "==", 0, RowFilter({}))


def list_expectations(case: Case, variant: Variant) -> list[Expectation]:
    """Return the `expect` rows that apply.

    A row overrides another on the same metric if its `filter_keys` are a strict superset.
    """
    rows = [row for row in case.expect if row.where.matches(variant)]
    if not any(row.metric == _NO_COPIES.metric for row in rows):
        rows.insert(0, _NO_COPIES)
    return [row for row in rows if not any(_is_override(other, row) for other in rows)]


def _is_override(narrow: Expectation, broad: Expectation) -> bool:
    # Two rows about different elements of a list metric do not contradict each other.
    about_names = {narrow.relation, broad.relation} <= {"has", "lacks"}
    same = narrow.metric == broad.metric and (not about_names or narrow.value == broad.value)
    return same and set(narrow.filter_keys) > set(broad.filter_keys)


def _is_no_worse(actual: Any, seen: Any, expected: Iterable[Expectation]) -> bool:
    """Return whether `actual` equals `seen`, or lies between `seen` and the expected value."""
    if not isinstance(actual, int):
        return bool(actual == seen)
    violated = (row.value for row in expected if not row.is_satisfied_by(actual))
    return all(min(seen, value) <= actual <= max(seen, value) for value in violated)


def _check_metrics(result: Result, expected: Iterable[Expectation]) -> Iterator[Finding]:
    for row in expected:
        if not row.is_satisfied_by(actual := result.metrics[row.metric]):
            distance = abs(actual - row.value) if isinstance(actual, int) else None
            yield Finding(row.metric, f"expected {row}, found {actual!r}", distance=distance)


def _get_mismatch_reason(
    row: KnownFailure, finding: Finding, result: Result, expected: Sequence[Expectation]
) -> str | None:
    """Return why the `known` row `row` does not match `finding`, or None if it matches."""
    check, seen = finding.check, row.seen.get(finding.check)
    if seen is None:
        if finding.is_fatal:
            return f"a 'known' row excuses a {finding.kind} only if its seen.{check} names it"
        return None
    if check == "bounds" and Capability.INDEX_ANALYSIS in result.missing_capabilities:
        return None  # a guard page reports the same access with a different message
    if check in CHECKS:
        texts = seen if isinstance(seen, list) else [seen]
        if any(_contains_phrase(finding.symptom, text) for text in texts):
            return None
        return f"the known defect has another symptom: {seen!r}"
    same_metric = [other for other in expected if other.metric == check]
    is_no_worse = _is_no_worse(result.metrics[check], seen, same_metric)
    return None if is_no_worse else f"worse than the known {seen!r}"


def _contains_phrase(symptom: str, text: str) -> bool:
    """Return whether `text` occurs in `symptom`, delimited at word and number boundaries."""
    return bool(re.search(rf"(?<![\w-]){re.escape(text)}(?!\w|\.\d)", symptom))


def validate_expectations(case: Case, variants: Iterable[Variant]) -> None:
    """Raise `UsageError` if an `expect` row applies a CUDA metric to a non-CUDA variant."""
    for variant in (variant for variant in variants if variant.target is not Target.CUDA):
        for row in list_expectations(case, variant):
            if row.metric in CUDA_METRICS:
                message = f'{row.metric} exists only on CUDA; add target = "cuda" to this row'
                error = InvalidCase(message, "expect", row.row, row.metric)
                raise locate_error(error, case.file, case.table)


def _list_unverified_checks(case: Case, result: Result) -> tuple[str, ...]:
    """Return the names of the required checks and `expect` metrics that were not evaluated."""
    checks = (name for name in result.unverified_checks if name in CHECKS)
    is_measured = bool(result.metrics) or not result.has_defect
    rows = list_expectations(case, result.variant) if is_measured else ()
    return tuple(
        dict.fromkeys([*checks, *(r.metric for r in rows if r.metric not in result.metrics)])
    )


def apply_expectations(case: Case, result: Result, tvm: Installation) -> Result:
    """Apply the case's `expect` and `known` rows to a result, and set its status."""
    expected = [
        row for row in list_expectations(case, result.variant) if row.metric in result.metrics
    ]
    checked = tuple(dict.fromkeys([*result.checked, *(row.metric for row in expected)]))
    unverified = _list_unverified_checks(case, result)
    rows = [
        row
        for row in case.known
        if row.where.matches(result.variant)
        and any(
            matches_release(row.releases, release)
            for release in list_adjacent_releases(tvm.version)
        )
    ]

    def match_known_failure(finding: Finding) -> Finding:
        mismatch_reasons = []
        for row in rows:
            if finding.check in row.fails:
                if not (mismatch_reason := _get_mismatch_reason(row, finding, result, expected)):
                    reason, is_unrecorded = row.why or "known defect", finding.check not in row.seen
                    return replace(finding, known=reason, matches_any_symptom=is_unrecorded)
                mismatch_reasons.append(mismatch_reason)
        return replace(
            finding, evidence=tuple(dict.fromkeys([*mismatch_reasons, *finding.evidence]))
        )

    findings = tuple(
        map(match_known_failure, [*result.findings, *_check_metrics(result, expected)])
    )
    passed = set(checked) - {finding.check for finding in findings}
    # Undefined behaviour can fail any of a row's checks, so the row is stale only if all pass.
    stale = [
        (row, fixed)
        for row in rows
        if matches_release(row.releases, tvm.version)
        and (fixed := [check for check in row.fails if check in passed])
        and (
            row.strict
            or not (
                set(row.fails) & set(unverified)
                or any(finding.check in row.fails for finding in findings)
            )
        )
    ]
    has_stale_row = tvm.published and any(row.strict for row, _ in stale)
    # A later release may fix a bundled row's defect, and users cannot edit the bundled rows.
    if has_stale_row and is_after_known_releases(tvm.version):
        has_stale_row = not is_bundled(case)
    if any(not finding.known for finding in findings) or has_stale_row:
        status = Status.FAIL
    elif unverified:
        status = Status.UNVERIFIED
    elif findings:
        status = Status.KNOWN
    else:
        status = Status.PASS if "run" in checked else Status.COMPILED
    notes = tuple(
        f"{locate_value(case.file, (case.table, 'known', row.row))}: {' and '.join(fixed)} "
        f"no longer failing on TVM {tvm.version}; narrow or remove this 'known' row"
        for row, fixed in stale
    )
    return replace(
        result,
        status=status,
        checked=checked,
        findings=findings,
        stale=notes,
        unverified=unverified,
    )


def update_status(case: Case, result: Result, tvm: Installation) -> Result:
    """Recompute the status of `result` after the `expect` or `known` rows of `case` changed."""
    if result.status in (Status.SKIP, Status.ERROR):
        return result
    findings = tuple(replace(f, known=None) for f in result.findings if f.check in CHECKS)
    checked = tuple(check for check in result.checked if check in CHECKS)
    return apply_expectations(case, replace(result, findings=findings, checked=checked), tvm)
