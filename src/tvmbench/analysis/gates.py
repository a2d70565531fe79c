"""Applies a comparison's policy to a change: which gates fail, and which are unverified."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvmbench.model.case import Case
from tvmbench.model.change import MEASURES, Change, Policy, Ratio, Verdict
from tvmbench.model.outcome import Outcome

# Noise alone never changes the time ratio of every interleaved pair by this factor.
_PAIR_NOISE = 2


def get_case_policy(case: Case | None, default: Policy) -> Policy:
    """Return `default` with the `fail_on` and `fail_above` that `case` sets."""
    if case is None:
        return default
    return replace(
        default,
        fail_on=default.fail_on if case.fail_on is None else case.fail_on,
        fail_above=default.fail_above if case.fail_above is None else case.fail_above,
    )


def apply_policy(change: Change, policy: Policy) -> Change:
    """Fill in the fields from which `Change.outcome` follows.

    A gated quantity without a measurement is unverified, even if measuring it was not attempted.
    """
    waived = tuple(dict.fromkeys([*change.waived, *policy.waived]))
    policy = replace(policy, waived=(*waived, *(MEASURES if "run" in waived else ())))
    needs_time = change.is_timeable and "time" not in policy.waived
    if needs_time and change.code_changed and "time" not in change.measures:
        change = replace(change, measures={**change.measures, "time": Ratio(Verdict.INCONCLUSIVE)})
    regressions = tuple(dict.fromkeys(_list_regressions(change, policy)))
    unverified = tuple(dict.fromkeys(_list_unverified_gates(change, policy)))
    unmeasured = tuple(
        name
        for name in MEASURES[1:]
        if change.is_timeable and change.compared and policy.is_gated(name)
        if name not in change.measures or change.measures[name].high is None
    )
    reason = change.reason or f"a side has no {', '.join(unverified)}"
    return replace(
        change,
        regressions=regressions,
        undecided="time" not in regressions and _can_exceed_limit(change, policy),
        suspected=change.suspected or _is_likely_slower(change, policy),
        unmeasured=unmeasured,
        unverified=unverified,
        waived=tuple(dict.fromkeys(policy.waived)),
        error=change.error or bool(unverified),
        reason=reason if unverified else change.reason,
    )


def _list_regressions(change: Change, policy: Policy) -> Iterator[str]:
    if policy.is_gated("checks"):
        yield from change.newly_failed
    for name, (base, new) in change.metrics.items():
        if policy.is_gated(name) and (not isinstance(new, int) or new > base):
            yield name
    for name, ratio in change.measures.items():
        is_slower = ratio.verdict is Verdict.SLOWER and (ratio.value or 0) >= policy.limit
        is_exempt = name == "time" and _is_below_min_added(change, ratio.value, policy)
        if policy.is_gated(name) and is_slower and not is_exempt:
            yield name


def _list_unverified_gates(change: Change, policy: Policy) -> Iterator[str]:
    yield from (name for name in change.unverified if name not in policy.waived)
    for name in change.missing_metrics:
        # Without `code_hash`, it is unknown whether the machine code changed.
        if policy.is_gated(name) or (name == "code_hash" and change.is_timeable):
            yield name


def _is_below_min_added(change: Change, factor: float | None, policy: Policy) -> bool:
    """Return whether the code is identical, and `factor` adds less than `min_added_seconds`."""
    base_seconds = change.measures["time"].base
    if change.code_changed or base_seconds is None or factor is None:
        return False
    return base_seconds * (factor - 1) < policy.min_added_seconds


def _can_exceed_limit(change: Change, policy: Policy) -> bool:
    ratio = change.measures.get("time")
    if not ratio or not policy.is_gated("time") or _is_below_min_added(change, ratio.high, policy):
        return False
    if not change.code_changed and ratio.verdict is not Verdict.INCONCLUSIVE:
        return False
    return ratio.high is None or ratio.high >= policy.limit


def _is_likely_slower(change: Change, policy: Policy) -> bool:
    """Return whether an inconclusive timing of identical code suggests a regression.

    It does if `ratio.low`, or the smallest pair ratio / `_PAIR_NOISE`, reaches `policy.limit`.
    """
    ratio = change.measures.get("time")
    if change.code_changed or not ratio or ratio.verdict is not Verdict.INCONCLUSIVE:
        return False
    factors = [new / base for base, new in ratio.pairs]
    low = max(ratio.low or 0, min(factors) / _PAIR_NOISE if len(factors) > 1 else 0)
    return low >= policy.limit and not _is_below_min_added(change, low, policy)


def list_unverified_reasons(changes: Sequence[Change]) -> Iterator[str]:
    """Yield the reasons why a comparison without a regression does not pass."""
    if any("values" in change.unverified for change in changes):
        yield "some values were not verified; for a target that can't run here, pass --compile-only"
    elif any(change.error for change in changes):
        yield "some variants could not be compared"
    if not any(change.compared for change in changes):
        yield "nothing was compared"
    if any(change.is_timing_unresolved and change.code_changed for change in changes):
        yield (
            "code changed, and its time was not shown to stay under the limit; "
            "repeat it on an idle machine that can run it, or leave time out with --no-time"
        )
    elif any(
        c.outcome is Outcome.UNVERIFIED and (c.is_timing_unresolved or c.unmeasured)
        for c in changes
    ):
        yield (
            "something that may have got worse was not shown to stay under the limit; "
            "compare the TVMs themselves, on an idle machine and with a larger --budget"
        )
