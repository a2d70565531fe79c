"""Formats a comparison's headline and upgrade advice, with caveats for omitted checks."""

from collections.abc import Iterator, Sequence

from tvmbench.analysis.gates import list_unverified_reasons
from tvmbench.analysis.grouping import get_time_ratio
from tvmbench.model.change import Cause, Policy
from tvmbench.model.errors import Exit
from tvmbench.model.saved import SavedComparison
from tvmbench.report.causes import PROBLEM_LABELS
from tvmbench.report.formatting import format_count


def format_headline(status: Exit, comparison: SavedComparison, causes: Sequence[Cause]) -> str:
    if status is Exit.FAILED:
        case_count = len({change.case for change in comparison.changes if change.regressions})
        cause_count = sum(cause.regression for cause in causes)
        return (
            f"{format_count(case_count, 'case')} regressed ({format_count(cause_count, 'cause')})"
        )
    if status is Exit.INCONCLUSIVE:
        return "Can't tell whether anything regressed"
    qualifiers = list(_list_omissions(comparison))
    if any(cause.label in PROBLEM_LABELS for cause in causes):
        qualifiers.append("see below")
    return f"No regression, but {'; '.join(qualifiers)}" if qualifiers else "No regression"


def format_advice(status: Exit, comparison: SavedComparison, causes: Sequence[Cause]) -> str:
    if status is Exit.FAILED:
        return "Before you upgrade, check whether these regressions affect your programs."
    if status is Exit.INCONCLUSIVE:
        return f"This is not a pass: {next(list_unverified_reasons(comparison.changes))}."
    if gaps := [*_list_omissions(comparison), *_list_evidence_gaps(comparison, causes)]:
        return f"This alone does not justify an upgrade: {'; '.join(gaps)}."
    return "Based on these cases, it is safe to upgrade."


def _list_omissions(comparison: SavedComparison) -> Iterator[str]:
    """Yield the checks and measurements that a passing comparison omitted."""
    if any("values" in change.waived for change in comparison.changes):
        yield "values were not checked"
    if untimed := {
        change.case
        for change in comparison.changes
        if change.code_changed and get_time_ratio(change).value is None
    }:
        yield f"code changed in {format_count(len(untimed), 'case')} and was not timed"
    checked = {result.case for result in comparison.new.results if result.outcome}
    if skipped := {change.case for change in comparison.changes} - checked:
        yield f"every variant of {format_count(len(skipped), 'case')} was skipped"


def _list_evidence_gaps(comparison: SavedComparison, causes: Sequence[Cause]) -> Iterator[str]:
    """Yield the reasons not to recommend an upgrade although the comparison passes."""
    if any(cause.label in ("broke", "failing") for cause in causes):
        yield "checks fail on the new side"
    identical = [c for c in comparison.changes if c.compared and not c.code_changed]
    if identical and not (comparison.probes or any(get_time_ratio(c).value for c in identical)):
        yield "the runtime's speed was not measured"
    elif any(probe.ratio.high is None for probe in comparison.probes):
        yield "a probe of the runtime has no result"
    if any(change.undecided for change in comparison.changes):
        yield "the time of some identical code was too noisy to bound"
    times = (get_time_ratio(change) for change in comparison.changes if change.code_changed)
    if any(time.high and time.high >= Policy().limit for time in times):
        yield "changed code may be slower by more than the default limit"
