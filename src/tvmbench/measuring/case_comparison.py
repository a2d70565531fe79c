"""Measures and explains the differences in one case, once both TVMs have checked it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tvmbench.analysis.changes import compare_results
from tvmbench.analysis.explain import find_changed_launches
from tvmbench.analysis.gates import apply_policy, get_case_policy
from tvmbench.analysis.grouping import get_time_ratio
from tvmbench.analysis.ratio_estimate import RUN_TIME, SPOT_CHECK
from tvmbench.analysis.sequential_test import measure_ratio
from tvmbench.checking.case_run import CaseRun
from tvmbench.ipc.once import Once
from tvmbench.measuring import compile_timing
from tvmbench.measuring.attribution import explain_change
from tvmbench.measuring.budget import Budget
from tvmbench.measuring.compile_timing import BuildCosts
from tvmbench.measuring.identical_code import IdenticalCodePolicy, IdenticalProgram, SamplePlan
from tvmbench.measuring.paired_timing import ProgramPair, Side, confirm_anomalies
from tvmbench.measuring.timing import SamplingBudget, Timings
from tvmbench.model.change import MEASURES, Anomaly, Change, Policy, Ratio
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.result import Result
from tvmbench.model.variant import StringEnum

# Variants that compile to the same two programs share these fields of their changes.
_PER_PROGRAM_FIELDS = ("measures", "explanation", "error", "reason", "suspected")


class Scope(StringEnum):
    """Which programs are timed."""

    CHANGED_CODE = "changed code"
    POSSIBLY_CHANGED = "possibly changed"
    ALL = "all"


@dataclass(frozen=True)
class ComparisonPlan:
    """What a comparison measures and explains, and what counts as a regression."""

    policy: Policy = Policy()  # noqa: RUF009  (it is frozen)
    measures: Sequence[str] = MEASURES
    scope: Scope = Scope.POSSIBLY_CHANGED
    explain: bool = True
    anomalies: bool = True
    budget: float = math.inf
    """The limit on the seconds of all measurements together."""

    @property
    def effective_policy(self) -> Policy:
        """`policy`, with every measure waived that is not in `measures`."""
        unrequested = [name for name in MEASURES if name not in self.measures]
        return replace(self.policy, waived=(*self.policy.waived, *unrequested))

    @property
    def includes_identical_code(self) -> bool:
        return "time" in self.measures and self.scope is not Scope.CHANGED_CODE


@dataclass(frozen=True)
class ComparisonContext:
    """The state that all cases of one comparison share."""

    plan: ComparisonPlan
    budget: Budget
    identical_code: IdenticalCodePolicy
    sample_plan: SamplePlan
    is_same_build: bool
    has_few_cases: bool
    """If true, the compile time of each build with changed code gets a sequential test."""

    def record_time(self, change: Change, base: Result, new: Result, policy: Policy) -> None:
        """Validate the runtime probes against the time in `change`, if its code is identical."""
        is_identical = base.correct and new.correct and not change.code_changed
        if is_identical and self.plan.includes_identical_code:
            program = IdenticalProgram.from_results(base, new, policy)
            self.identical_code.record_ratio(program, get_time_ratio(change), policy)


@dataclass(frozen=True)
class CaseComparison:
    """The outcome of comparing one case on two TVMs."""

    changes: list[Change]
    base: list[Result]
    new: list[Result]
    anomalies: list[Anomaly]
    builds: list[BuildCosts] = field(default_factory=list)

    @property
    def is_sound(self) -> bool:
        return not any(change.error for change in self.changes)


class _Row(NamedTuple):
    """The two results of one variant, and the differences that are known so far."""

    base: Result
    new: Result
    change: Change

    @property
    def is_correct(self) -> bool:
        return self.base.correct and self.new.correct

    @property
    def programs(self) -> tuple[str, str] | None:
        """The identifiers of both programs, or None if there is nothing to measure."""
        base, new = self.base.program, self.new.program
        return (base, new) if self.change.compared and base and new else None


class CaseMeasurement:
    """Turns the checked results of one case into a `CaseComparison`."""

    def __init__(self, context: ComparisonContext, runs: Sequence[CaseRun]) -> None:
        self._context, self._plan, self._runs = context, context.plan, runs
        self._policy = get_case_policy(runs[1].case, context.plan.effective_policy)
        self._builds: dict[object, BuildCosts] = {}
        self._once = Once()

    def compare(self, base_results: list[Result], new_results: list[Result]) -> CaseComparison:
        rows = [
            _Row(base, new, compare_results(base, new))
            for base, new in zip(base_results, new_results, strict=True)
        ]
        measured = self._measure_distinct_programs(rows)
        changes = []
        for row in rows:
            if row.programs:
                row = row._replace(change=_copy_measurements(measured[row.programs], row.change))
                # Variants that compile to the same program still run different passes.
                row = _run_step(self._add_compile_costs, row)
            changes.append(apply_policy(row.change, self._policy))
        anomalies = self._confirm_anomalies(new_results, changes)
        builds = list(self._builds.values())
        return CaseComparison(changes, base_results, new_results, anomalies, builds)

    def _measure_distinct_programs(self, rows: Sequence[_Row]) -> dict[tuple[str, str], Change]:
        """Time and explain the first variant of each distinct (base, new) pair of programs.

        The programs that `sample_plan` selects are measured before the others.
        """
        distinct: dict[tuple[str, str], _Row] = {}
        for row in rows:
            if row.programs:
                distinct.setdefault(row.programs, row)
        identical = [r.new for r in distinct.values() if r.is_correct and not r.change.code_changed]
        sample = self._context.sample_plan.select_programs(self._runs[1].case, identical)
        measured = {}
        for programs, row in sorted(distinct.items(), key=lambda item: item[1].new not in sample):
            row = _run_step(lambda row: self._add_time(row, row.new in sample), row)
            self._context.record_time(row.change, row.base, row.new, self._policy)
            measured[programs] = _run_step(self._add_explanation, row).change
        return measured

    def _add_time(self, row: _Row, is_sampled: bool) -> Change:
        base, new, change = row
        if "time" not in self._plan.measures or not row.is_correct:
            return change
        limit = self._policy.limit if "time" in self._policy.fail_on else math.inf
        thresholds = RUN_TIME
        if not change.code_changed:
            if not self._plan.includes_identical_code:
                return change
            context, program = self._context, IdenticalProgram.from_results(base, new, self._policy)
            is_needed = context.identical_code.needs_timing(program)
            if not (is_needed or is_sampled or self._plan.scope is Scope.ALL):
                return change
            # If the budget is already spent, a slowdown can't be excluded, so it is suspected.
            is_unmeasured = context.budget.is_spent and not context.is_same_build
            is_suspected = is_unmeasured or context.identical_code.is_suspected(program)
            change = replace(change, suspected=is_suspected)
            if self._plan.scope is not Scope.ALL and limit > SPOT_CHECK.final_equivalence_bound:
                thresholds = SPOT_CHECK
        programs = ProgramPair(
            Side(self._runs[0], new.variant, find_changed_launches(base.launches, new.launches)),
            Side(self._runs[1], new.variant, find_changed_launches(new.launches, base.launches)),
        )
        try:
            with self._context.budget.track() as remaining:
                ratio = measure_ratio(
                    programs.sample, thresholds, programs.sample_relinked, limit, remaining
                )
        except WorkerFailure:
            # Time the sides separately, to find out whether only the new one fails on later calls.
            results = (
                Timings().time_result(run, result, SamplingBudget())
                for run, result in zip(self._runs, (base, new), strict=True)
            )
            if (change := compare_results(*results)).newly_failed:
                return change
            raise
        return replace(change, measures={"time": ratio})

    def _add_explanation(self, row: _Row) -> Change:
        time = get_time_ratio(row.change)
        if not (self._plan.explain and (row.change.code_changed or time.changed)):
            return row.change
        changed_time = time if time.changed else None
        explanation = explain_change(self._runs, (row.base, row.new), changed_time)
        return replace(row.change, explanation=explanation)

    def _add_compile_costs(self, row: _Row) -> Change:
        change, variant = row.change, row.new.variant
        requested = compile_timing.QUANTITIES.keys() & set(self._plan.measures)
        is_gated = any(map(self._policy.is_gated, requested))
        is_in_scope = self._plan.scope is not Scope.CHANGED_CODE or change.code_changed or is_gated
        if not (requested and row.is_correct and is_in_scope):
            return change

        def measure_build() -> dict[str, Ratio]:
            base, new = (run.builds.get_build(variant).cost for run in self._runs)
            self._builds[variant.build_key] = BuildCosts(change.case, variant, (base, new))
            is_highlighted = change.code_changed and self._context.has_few_cases
            if self._plan.scope is Scope.ALL or is_gated or is_highlighted:
                return compile_timing.measure_build_ratios(
                    self._runs, variant, self._context.budget
                )
            return compile_timing.compute_single_pair_ratios((base, new))

        ratios = self._once(variant.build_key, measure_build)
        return replace(change, measures={**change.measures, **ratios})

    def _confirm_anomalies(
        self, results: Sequence[Result], changes: Sequence[Change]
    ) -> list[Anomaly]:
        times = {
            result.variant: (result.program, ratio.base + ratio.added)
            for result, change in zip(results, changes, strict=True)
            if (ratio := get_time_ratio(change)).base and self._plan.anomalies
        }
        with self._context.budget.track() as remaining:
            return list(confirm_anomalies(self._runs[1], times)) if remaining else []


def _run_step(step: Callable[[_Row], Change], row: _Row) -> _Row:
    """Apply `step`. If a worker fails, record the error and keep the earlier steps' results."""
    try:
        change = step(row)
    except WorkerFailure as failure:
        change = replace(row.change, error=True, reason=f"while it was measured: {failure}")
    return row._replace(change=change)


def _copy_measurements(measured: Change, change: Change) -> Change:
    """Return `change` with the measurements of `measured`, which has the same two programs."""
    if measured.variant == change.variant:
        return measured
    fields = {name: getattr(measured, name) for name in _PER_PROGRAM_FIELDS}
    return replace(change, same_as=measured.variant, **fields)
