"""Reduces a regression between two TVM versions: a slowdown or an increased metric."""

from collections.abc import Sequence
from dataclasses import replace

from tvmbench.analysis.bisection import Symptom, find_worst_symptom
from tvmbench.analysis.changes import compare_results
from tvmbench.analysis.gates import apply_policy
from tvmbench.analysis.sequential_test import confirm_ratio_above
from tvmbench.authoring.reduce import failure_reducer
from tvmbench.authoring.reduce.failure_reducer import Reduction
from tvmbench.checking.case_run import CaseRun, open_case_pair
from tvmbench.environments.tvm_worker import Worker
from tvmbench.machine.description import count_cores
from tvmbench.measuring.case_comparison import CaseComparison, ComparisonPlan, Scope
from tvmbench.measuring.comparison import Comparison
from tvmbench.measuring.paired_timing import ProgramPair, Side, map_concurrently
from tvmbench.model.case import Case
from tvmbench.model.change import Policy
from tvmbench.model.errors import UsageError
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.result import METRICS, Finding
from tvmbench.model.variant import Variant

_ANY_WORSENING = Policy(("time", *(name for name, kind in METRICS.items() if kind is int)), 0, 0)


def _compare_case(
    workers: tuple[Worker, Worker],
    case: Case,
    variants: Sequence[Variant],
    policy: Policy,
    timed: bool = True,
) -> CaseComparison:
    plan = ComparisonPlan(policy, ["time"] if timed else [], Scope.ALL, anomalies=False)
    ((_, compared),) = Comparison(workers, [case], variants, plan).iter_outcomes()
    return compared


def _find_worst_symptom(compared: CaseComparison) -> Symptom | None:
    """Return the worst regression, or else the worst change below the policy's thresholds."""
    lenient = [apply_policy(change, _ANY_WORSENING) for change in compared.changes]
    slower = [
        replace(change, regressions=("time",)) for change in lenient if "time" in change.regressions
    ]
    return (
        find_worst_symptom(compared.changes)
        or find_worst_symptom(slower)
        or find_worst_symptom(lenient)
    )


def reduce_change(
    workers: tuple[Worker, Worker], case: Case, variants: Sequence[Variant], policy: Policy
) -> Reduction | None:
    """Shrink `case` while it regresses on `workers[1]`. Return None if it does not regress."""
    compared = _compare_case(workers, case, variants, policy)
    if not (symptom := _find_worst_symptom(compared)):
        return None
    name, variant = symptom.name, symptom.change.variant
    result = next(item for item in compared.new if item.variant == variant)
    finding = next((item for item in result.findings if item.check == name), None)
    if finding and name in failure_reducer.REDUCIBLE:
        reduced = failure_reducer.reduce_failure(workers[1], case, result, finding, base=workers[0])
        change = _compare_case(workers, reduced.case, [variant], policy, timed=False).changes[0]
        return replace(reduced, change=change)

    def is_worse(candidate: Case) -> bool:
        try:
            with open_case_pair(workers, candidate) as runs:
                return _has_symptom(symptom, runs)
        except UsageError, WorkerFailure:  # the candidate is not a valid case
            return False

    # Timed candidates run one at a time, so that they do not disturb each other.
    reduced_case = failure_reducer.shrink_case(
        workers[1], case, name, is_worse, 1 if name == "time" else count_cores()
    )
    final = _compare_case(workers, reduced_case, [variant], policy, timed=name == "time")
    change, outcome = final.changes[0], final.new[0]
    if name not in apply_policy(change, _ANY_WORSENING).regressions and name not in change.metrics:
        # The reduced case was a false positive, so fall back to the original case.
        reduced_case = failure_reducer.build_initial_case(workers[1], case, name)
        outcome, change = result, symptom.change
    return Reduction(reduced_case, outcome, Finding(name, "is worse than on the base"), change)


def _has_symptom(symptom: Symptom, runs: Sequence[CaseRun]) -> bool:
    """Return whether `runs` show an increase in `symptom`'s metric, or over half its slowdown."""
    variant = symptom.change.variant
    base, new = map_concurrently(lambda run: run.check(variant), runs)
    change = compare_results(base, new)
    if not (base.correct and new.correct) or change.code_changed != symptom.change.code_changed:
        return False
    if symptom.name != "time":
        return bool(apply_policy(change, Policy((symptom.name,))).regressions)
    min_ratio = (1 + (symptom.change.measures["time"].value or 1)) / 2
    return bool(
        confirm_ratio_above(ProgramPair(*(Side(run, variant) for run in runs)).sample, min_ratio)
    )
