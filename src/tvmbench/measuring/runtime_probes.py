"""Times the runtime functions of two TVMs, so that programs with identical code need no timing."""

import contextlib
from dataclasses import replace
from pathlib import Path

from tvmbench.analysis.ratio_estimate import Thresholds
from tvmbench.analysis.runtime_costs import (
    PROBES,
    Probe,
    compute_max_change,
    is_covered,
    iter_used_probes,
)
from tvmbench.analysis.sequential_test import measure_ratio
from tvmbench.case.load import load_table
from tvmbench.checking.case_run import open_case_pair
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring.budget import Budget
from tvmbench.measuring.paired_timing import ProgramPair, Side, map_concurrently
from tvmbench.model.case import Case
from tvmbench.model.change import ProbeChange, Ratio, Verdict
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.result import Result
from tvmbench.model.variant import Fusion, Schedule, Target, Variant

# The address of a library's code changes a cost of nanoseconds by a few percent.
_FIXED_COST = Thresholds(
    min_change=1.05, equivalence_bound=1.1, final_equivalence_bound=1.15, timeout=2
)
_MATHS = Thresholds(
    min_change=1.01, equivalence_bound=1.025, final_equivalence_bound=1.03, timeout=2
)
_PROGRAMS = Path(__file__).parents[1] / "worker/build/probes.py"


def make_probe_case(probe: Probe) -> Case:
    data = {"type": f"float32[{probe.size}]", "range": [0.5, 2]}
    case = load_table(_PROGRAMS, probe.name, {"inputs": {"x": data}, "graph": "abs(x)"})
    function = "maths" if probe.maths else probe.name
    params = {"size": probe.size, "count": probe.uses, **probe.maths}
    return replace(case, module=f"{_PROGRAMS}:{function}", params=params)


def get_probe_variant(probe: Probe) -> Variant:
    return Variant(Target.CPU, Fusion.OFF, Schedule.STOCK, 2 if probe.name == "parallel" else 1)


def _get_thresholds(probe: Probe) -> Thresholds:
    return _MATHS if probe.maths else _FIXED_COST


class RuntimeProbes:
    """Measures each probe once, when a program first needs it."""

    def __init__(self, workers: tuple[Worker, Worker], budget: Budget | None = None) -> None:
        self._workers, self._budget = workers, budget or Budget()
        self._ratios: dict[str, Ratio] = {}

    @property
    def changes(self) -> list[ProbeChange]:
        return [ProbeChange(name, self._ratios[name]) for name in PROBES if name in self._ratios]

    def compute_max_change(self, result: Result, seconds: float) -> float | None:
        """Return the largest relative change that the runtime could cause in a call of `seconds`.

        Return None if a function that the program uses has no probe, or no interval.
        """
        calls, needed = result.runtime_calls, self._measure_needed(result)
        if result.missing_capabilities:  # the program's runtime calls in loops were not counted
            return None
        if not (is_covered(calls) and all(ratio.low for _, ratio, _ in needed)):
            return None
        return sum(compute_max_change(*usage, seconds) for usage in needed)

    def compute_measured_slowdown(self, result: Result, seconds: float) -> float:
        """Like `compute_max_change`, but only over the probes with a significant slowdown."""
        return sum(
            compute_max_change(probe, ratio, uses, seconds)
            for probe, ratio, uses in self._measure_needed(result)
            if ratio.verdict is Verdict.SLOWER
            or (ratio.low or 0) > _get_thresholds(probe).min_change
        )

    def _measure_needed(self, result: Result) -> list[tuple[Probe, Ratio, int]]:
        """Return each probe that the program needs, its ratio, and the program's use count."""
        return [
            (probe, self._get_ratio(probe), uses)
            for probe, uses in iter_used_probes(result.runtime_calls)
            if get_probe_variant(probe).threads <= result.variant.threads
        ]

    def _get_ratio(self, probe: Probe) -> Ratio:
        if probe.name not in self._ratios:
            self._ratios[probe.name] = Ratio(Verdict.INCONCLUSIVE)
            for name in probe.includes:
                self._get_ratio(PROBES[name])
            with contextlib.suppress(WorkerFailure), self._budget.track() as remaining:
                if remaining:
                    self._ratios[probe.name] = self._measure(probe, remaining)
        return self._ratios[probe.name]

    def _measure(self, probe: Probe, budget: float) -> Ratio:
        case, variant = make_probe_case(probe), get_probe_variant(probe)
        with open_case_pair(self._workers, case, use_pipeline=False) as runs:
            map_concurrently(lambda run: run.builds.get_build(variant), runs)
            programs = ProgramPair(*(Side(run, variant) for run in runs))
            ratio = measure_ratio(
                programs.sample, _get_thresholds(probe), programs.sample_relinked, budget=budget
            )
        return replace(ratio, pairs=tuple((a / probe.uses, b / probe.uses) for a, b in ratio.pairs))
