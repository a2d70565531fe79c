"""Compares two results of one variant, whether they are live or saved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvmbench.analysis.failure_severity import is_new_failure
from tvmbench.model.change import Change
from tvmbench.model.outcome import Outcome
from tvmbench.model.result import CHECKS, CUDA_METRICS, METRICS, Result, Status
from tvmbench.model.variant import Target


def compare_results(base: Result, new: Result) -> Change:
    """Compare the checks and exact metrics of two results.

    A failure that only `new` has is reported even if a `known` row matches it.
    """
    base, new = _convert_one_sided_error(base, new), _convert_one_sided_error(new, base)
    change = Change(new.case, new.variant, waived=tuple(n for n in new.waived if n in base.waived))
    for status in (Status.ERROR, Status.SKIP):
        for name, side in (("base", base), ("new", new)):
            if side.status is status:
                # A variant that the base skips is not an error if `new` passes or skips it too.
                is_added = base.outcome is None and new.outcome in (None, Outcome.PASSED)
                reason = f"{name}: {side.reason}"
                return replace(change, compared=False, error=not is_added, reason=reason)
    broke = tuple(dict.fromkeys(f.check for f in new.findings if is_new_failure(f, base, new)))
    passed = {name for name, outcome in new.check_outcomes.items() if outcome is Outcome.PASSED}
    fixed = tuple(check for check in base.failed if check in passed)
    if set(broke) & set(CHECKS):  # replacing one failure by another is not a fix
        fixed = tuple(check for check in fixed if check not in CHECKS)
    groups = _format_fusion_groups(base), _format_fusion_groups(new)
    before, after = _get_valid_metrics(base), _get_valid_metrics(new)
    both_ran = bool(before and after)
    return replace(
        _add_unverified(change, base, new),
        compared=bool(broke or fixed) or both_ran or "values" in base.checked + new.checked,
        newly_failed=broke,
        fixed=fixed,
        metrics={
            name: (before[name], after[name])
            for name in METRICS
            if name in before.keys() & after and before[name] != after[name]
        },
        evidence=tuple(_list_evidence(base, new, broke)),
        regrouped=" -> ".join(groups) if both_ran and groups[0] != groups[1] else None,
        is_timeable=not (base.has_defect or new.has_defect),
    )


def _get_valid_metrics(result: Result) -> Mapping[str, Any]:
    """Return the metrics, without `code_size` and `code_hash` if the kernels' code is empty.

    Saved CUDA results can have such values.
    """
    if result.metrics.get("code_size") == 0 and result.metrics.get("kernels"):
        return {k: v for k, v in result.metrics.items() if k not in ("code_size", "code_hash")}
    return result.metrics


def _add_unverified(change: Change, base: Result, new: Result) -> Change:
    """Record the checks and metrics that a side lacks, and that therefore can't be compared."""
    sides = {"base": base, "new": new}
    waived_on_one_side = sorted({*base.waived} ^ {*new.waived})
    checks = tuple(
        dict.fromkeys([*base.unverified_checks, *new.unverified_checks, *waived_on_one_side])
    )
    is_cuda = new.variant.target is Target.CUDA
    measured = [_get_valid_metrics(r) for r in sides.values() if r.metrics or not r.has_defect]
    metrics = tuple(
        name
        for name in METRICS
        if (is_cuda or name not in CUDA_METRICS) and any(name not in side for side in measured)
    )
    causes = {
        name: "; ".join(side.unverified_causes if side.unverified_checks else side.missing_causes)
        for name, side in sides.items()
    }
    if causes["base"] == causes["new"]:
        causes = {"both sides": causes["new"]}
    reason = "; ".join(f"{name}: {cause}" for name, cause in causes.items() if cause)
    return replace(change, unverified=checks, missing_metrics=metrics, reason=reason or None)


def _convert_one_sided_error(side: Result, other: Result) -> Result:
    """Convert `side` to a failure if `tuned` raised a compile error there but not in `other`."""
    other_compiled = other.check_outcomes["compile"] is Outcome.PASSED
    if side.status is Status.ERROR and "compile" in side.failed and other_compiled:
        return replace(side, status=Status.FAIL)
    return side


def _list_evidence(base: Result, new: Result, broke: Sequence[str]) -> Iterator[str]:
    for finding in sorted(new.findings, key=lambda finding: finding.check not in broke):
        if finding.check in broke or (finding.check in CHECKS and not finding.known):
            yield f"{finding.check}: {finding.message}"
            yield from finding.evidence[:3]
    for finding in base.findings:
        if finding.check in broke or (finding.check in CHECKS and set(broke) & set(CHECKS)):
            yield f"the base had {finding.check}: {finding.symptom}"


def _format_fusion_groups(result: Result) -> str:
    return "".join(f"[{', '.join(kernel.operators)}]" for kernel in result.launches)
