"""Bisects releases or commits, by comparing each with the first or the last of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvmbench.analysis.bisection import Symptom, find_first_bad, find_worst_symptom
from tvmbench.checking.suite import validate_setup
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring.case_comparison import ComparisonPlan, Scope
from tvmbench.measuring.comparison import Comparison
from tvmbench.model.case import Case
from tvmbench.model.change import MEASURES, Change, Policy
from tvmbench.model.errors import SetupError, UsageError
from tvmbench.model.variant import Variant

_VERDICT_LABELS = {True: "bad", False: "good", None: "unclear"}


@dataclass(frozen=True)
class BisectionTarget:
    """The differences between the first and the last step, and the symptom to bisect."""

    changes: list[Change]
    """The changes with the first step as base and the last step as new."""
    symptom: Symptom | None
    is_fix: bool = False
    """Whether the first step has the symptom, so that the search is for its fix."""


@dataclass(frozen=True)
class Bisection:
    """A search through releases or commits for the first one that has a regression, or a fix."""

    steps: Sequence[str]
    """The releases or commits, in chronological order."""
    start: Callable[[str], Worker]
    """Returns a step's worker, or raises `SetupError`."""
    ends: tuple[Worker, Worker]
    cases: Sequence[Case]
    policy: Policy
    try_first: str | None = None

    def compare_ends(self, variants: Sequence[Variant]) -> BisectionTarget:
        """Find a regression from the first step to the last, or else a symptom that was fixed."""
        measures = [name for name in MEASURES if name == "time" or name in self.policy.fail_on]
        plan = ComparisonPlan(self.policy, measures, Scope.ALL, anomalies=False)
        validate_setup(self.cases, *self.ends)

        def compare(base: Worker, new: Worker, cases: Sequence[Case]) -> list[Change]:
            return Comparison((base, new), cases, variants, plan).list_changes()

        first, last = self.ends
        if symptom := find_worst_symptom(forward := compare(first, last, self.cases)):
            return BisectionTarget(forward, symptom)
        moved = {change.case for change in forward if _has_possible_improvement(change)}
        backward = compare(last, first, [case for case in self.cases if case.id in moved])
        return BisectionTarget(forward, find_worst_symptom(backward), is_fix=True)

    def search(
        self, symptom: Symptom, is_fix: bool, report: Callable[[str, str, str], None]
    ) -> Sequence[str]:
        """Return the candidates for the step that introduced `symptom`, or if `is_fix`, fixed it.

        `report` receives each tested step, its verdict label, and the reason if it was skipped.
        """
        cases = [case for case in self.cases if case.id == symptom.change.case]
        measures = [name for name in MEASURES if name == symptom.name]
        plan = ComparisonPlan(self.policy, measures, Scope.ALL, explain=False, anomalies=False)
        good = self.ends[1] if is_fix else self.ends[0]

        def matches_last_step(step: str) -> bool | None:
            try:
                with self.start(step) as worker:
                    validate_setup(cases, worker)
                    comparison = Comparison((good, worker), cases, [symptom.change.variant], plan)
                    ((_, compared),) = comparison.iter_outcomes()
            except (SetupError, UsageError) as error:
                report(step, "skipped", " ".join(str(error).split()))
                return None
            is_bad = symptom.is_present_in(compared.changes[0], compared.new[0].checked)
            report(step, _VERDICT_LABELS[is_bad], "")
            return None if is_bad is None else is_bad != is_fix

        return find_first_bad(self.steps, matches_last_step, self.try_first)


def _has_possible_improvement(change: Change) -> bool:
    return bool(change.fixed or change.metrics or any(r.changed for r in change.measures.values()))
