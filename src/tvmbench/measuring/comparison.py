"""Compares two TVMs on a list of cases."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from tvmbench.analysis.gates import get_case_policy
from tvmbench.checking import suite
from tvmbench.checking.case_run import CaseRun, open_case_pair
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring import compile_timing
from tvmbench.measuring.budget import Budget
from tvmbench.measuring.case_comparison import (
    CaseComparison,
    CaseMeasurement,
    ComparisonContext,
    ComparisonPlan,
)
from tvmbench.measuring.checkpoint import resume_from_journal
from tvmbench.measuring.identical_code import IdenticalCodePolicy, SamplePlan
from tvmbench.measuring.paired_timing import map_concurrently
from tvmbench.measuring.runtime_probes import RuntimeProbes
from tvmbench.measuring.suite_run import CASES_PER_BATCH
from tvmbench.model.case import Case
from tvmbench.model.change import Change, CompileChange
from tvmbench.model.variant import Variant
from tvmbench.storage.journal import Journal

# The limit for `ComparisonContext.has_few_cases`.
_MAX_FEW_CASES = 4


class Comparison:
    """One comparison of two TVMs. Both workers must have been prepared for `cases`."""

    def __init__(
        self,
        workers: tuple[Worker, Worker],
        cases: Sequence[Case],
        variants: Sequence[Variant],
        plan: ComparisonPlan,
    ) -> None:
        self._workers, self._variants = workers, variants
        budget = Budget(plan.budget)
        self.probes = RuntimeProbes(workers, budget)
        is_on_device = any(workers[0].has_device(variant.target) for variant in variants)
        self._context = ComparisonContext(
            plan,
            budget,
            IdenticalCodePolicy(None if is_on_device else self.probes),
            SamplePlan(cases, is_on_device),
            is_same_build=workers[0].build_hash == workers[1].build_hash,
            has_few_cases=len(cases) <= _MAX_FEW_CASES,
        )
        self._cases = self._context.sample_plan.sort_cases(cases)

    def iter_outcomes(
        self, journal: Journal[CaseComparison] | None = None
    ) -> Iterator[tuple[Case, CaseComparison]]:
        """Compare and yield each case, reusing what an interrupted command saved in `journal`.

        If a program with identical code slows down by more than the runtime probes' bound, the
        cases with untimed programs are compared and yielded again. The second outcome replaces the
        first.
        """
        plan, partly_timed = self._context.plan, []
        outcomes = self._compare_cases(self._cases)
        if journal:
            outcomes = resume_from_journal(
                journal, self._workers, self._cases, self._variants, plan, self._compare_cases
            )
        for case, outcome in zip(self._cases, outcomes, strict=True):
            policy = get_case_policy(case, plan.effective_policy)
            # An outcome from the journal has not been recorded in this process yet.
            for change, base, new in zip(outcome.changes, outcome.base, outcome.new, strict=True):
                self._context.record_time(change, base, new, policy)
            if any(c.is_timeable and "time" not in c.measures for c in outcome.changes):
                partly_timed.append(case)
            yield case, outcome
        if self._context.identical_code.is_contradicted:
            yield from zip(partly_timed, self._compare_cases(partly_timed), strict=True)

    def list_changes(self) -> list[Change]:
        latest = {case.id: outcome for case, outcome in self.iter_outcomes()}
        return [change for outcome in latest.values() for change in outcome.changes]

    def summarize_compile_costs(self, outcomes: Iterable[CaseComparison]) -> CompileChange | None:
        """Compare the overall cost of compiling. `outcomes` must cover every case."""
        builds = [build for outcome in outcomes for build in outcome.builds]
        budget = self._context.budget
        return compile_timing.compare_compile_costs(self._workers, self._cases, builds, budget)

    def _compare_cases(self, cases: Sequence[Case]) -> Iterator[CaseComparison]:
        """Check each batch of `cases` in parallel, then measure it while nothing else runs."""
        for batch in itertools.batched(cases, CASES_PER_BATCH, strict=False):
            with contextlib.ExitStack() as stack:
                pairs = [stack.enter_context(open_case_pair(self._workers, c)) for c in batch]
                runs = list(itertools.chain(*pairs))
                stack.callback(map_concurrently, CaseRun.close, runs)
                results = iter(list(suite.check_all(runs, self._variants)))
                for pair in pairs:
                    yield CaseMeasurement(self._context, pair).compare(next(results), next(results))
