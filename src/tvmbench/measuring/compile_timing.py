"""Compares the cost of compiling on two TVMs: for one build, for a suite, and for each pass."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tvmbench.analysis.pass_times import (
    CostPair,
    find_candidate_passes,
    find_outliers,
    list_pass_pairs,
)
from tvmbench.analysis.ratio_estimate import COMPILE_COST, Pair, compute_ratio
from tvmbench.analysis.sampler import Recording, Sampler, StoppingRule, map_source
from tvmbench.analysis.sequential_test import measure_ratio
from tvmbench.checking.builds import Builds
from tvmbench.checking.case_run import CaseRun, open_case_pair
from tvmbench.environments.tvm_worker import Worker
from tvmbench.machine.description import get_current_processor_index
from tvmbench.measuring.budget import Budget
from tvmbench.measuring.paired_timing import map_concurrently
from tvmbench.model.case import Case
from tvmbench.model.change import CompileChange, PassChange, Ratio, Verdict
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import CompileCost
from tvmbench.model.variant import Fusion, Variant

QUANTITIES: dict[str, Callable[[CompileCost], float]] = {
    "compile_time": lambda cost: cost.seconds,
    "memory": lambda cost: cost.memory,
}
# The checks compile in parallel, so their compile times are noisy. They are used to screen for
# slower passes only if there are at least this many builds.
_MIN_BUILDS_FOR_SCREENING = 100
_SCREENING_PAIRS, _MAX_PAIRS = 4, 16
_MAX_OUTLIERS = 4
_OVERALL_THRESHOLDS = replace(COMPILE_COST, trim_fraction=0)
# About eighty passes are tested, so each has a lower error rate.
_PASS_THRESHOLDS = replace(COMPILE_COST, alpha=0.002)


@dataclass(frozen=True)
class BuildCosts:
    """The cost of compiling one variant on each side."""

    case: str
    variant: Variant
    costs: CostPair


def _compile_both(
    measure: Callable[[Builds, Variant, int, bool], CompileCost],
    runs: Sequence[CaseRun],
    variant: Variant,
    restarted: bool,
) -> CostPair:
    """Compile both sides concurrently on one processor, so that the OS interleaves them."""
    processor = get_current_processor_index()
    base, new = map_concurrently(
        lambda run: measure(run.builds, variant, processor, restarted), runs
    )
    return base, new


def _get_pair(name: str, costs: CostPair) -> Pair:
    return QUANTITIES[name](costs[0]), QUANTITIES[name](costs[1])


def sample_compile_time(runs: Sequence[CaseRun], variant: Variant, restarted: bool) -> Pair:
    return _get_pair("compile_time", _compile_both(Builds.measure_cost, runs, variant, restarted))


def compute_single_pair_ratios(costs: CostPair) -> dict[str, Ratio]:
    """Return the compile-time and memory ratios of `costs`. One pair is always `INCONCLUSIVE`."""
    return {name: compute_ratio([_get_pair(name, costs)], COMPILE_COST) for name in QUANTITIES}


def measure_build_ratios(
    runs: Sequence[CaseRun], variant: Variant, budget: Budget
) -> dict[str, Ratio]:
    """Measure the compile time of `variant`, and the peak memory of compiling and calling it."""
    # One compilation yields both quantities, so the second test replays the first one's samples.
    recordings = [
        Recording(functools.partial(_compile_both, Builds.measure_cost, runs, variant, restarted))
        for restarted in (False, True)
    ]
    ratios = {}
    for name in QUANTITIES:
        get_pair = functools.partial(_get_pair, name)
        screening, confirmation = (map_source(get_pair, r.replay()) for r in recordings)
        with budget.track() as remaining:
            ratios[name] = measure_ratio(screening, COMPILE_COST, confirmation, budget=remaining)
    return ratios


class _PassSampler:
    """Recompiles builds that have been checked, to time their passes precisely."""

    def __init__(self, workers: Sequence[Worker], cases: Sequence[Case], budget: Budget) -> None:
        self._workers, self._budget = workers, budget
        self._cases = {case.id: case for case in cases}

    def collect(
        self, builds: Sequence[BuildCosts], restarted: bool, rule: StoppingRule[BuildCosts]
    ) -> list[BuildCosts]:
        """Recompile `builds` round-robin, until `rule` or the budget stops the sampling."""
        queue = itertools.cycle(builds)
        with self._budget.track() as remaining:
            return Sampler(remaining).collect(
                lambda: self._compile_again(next(queue), restarted), rule
            )

    def _compile_again(self, build: BuildCosts, restarted: bool) -> BuildCosts | None:
        with (
            contextlib.suppress(WorkerFailure),  # the checks have already reported on this build
            open_case_pair(self._workers, self._cases[build.case]) as runs,
        ):
            costs = _compile_both(Builds.measure_warm_cost, runs, build.variant, restarted)
            return replace(build, costs=costs)
        return None

    def confirm_passes(
        self, names: Sequence[str], builds: Sequence[BuildCosts]
    ) -> Iterator[PassChange]:
        """Yield the passes among `names` that are also slower in separately started TVMs."""
        rule = StoppingRule[BuildCosts](
            lambda samples: all(
                _is_pass_decided(name, _truncate_at_decision(name, samples)) for name in names
            ),
            max_attempts=_MAX_PAIRS,
        )
        all_samples = self.collect(builds, restarted=True, rule=rule)
        for name in names:
            samples = _truncate_at_decision(name, all_samples)
            if (ratio := _compute_pass_ratio(name, samples)).verdict is Verdict.SLOWER:
                total_seconds = sum(sample.costs[0].seconds for sample in samples)
                fraction = sum(new - base for base, new in ratio.pairs) / total_seconds
                case_ids = tuple(dict.fromkeys(sample.case for sample in samples))
                yield PassChange(name, ratio, fraction, case_ids)


def _compute_pass_ratio(name: str, samples: Sequence[BuildCosts]) -> Ratio:
    return compute_ratio(list_pass_pairs([s.costs for s in samples], name), _PASS_THRESHOLDS)


def _truncate_at_decision(name: str, samples: Sequence[BuildCosts]) -> Sequence[BuildCosts]:
    """Return the shortest prefix of `samples` that decides the pass `name`, or else all of them."""
    prefixes = (samples[:count] for count in range(1, len(samples)))
    return next((prefix for prefix in prefixes if _is_pass_decided(name, prefix)), samples)


def _is_pass_decided(name: str, samples: Sequence[BuildCosts]) -> bool:
    ratio = _compute_pass_ratio(name, samples)
    is_bounded = ratio.high is not None and ratio.high < _PASS_THRESHOLDS.equivalence_bound
    return ratio.changed or (is_bounded and len(ratio.pairs) >= _SCREENING_PAIRS)


def _select_fast_builds(builds: Sequence[BuildCosts], name: str | None = None) -> list[BuildCosts]:
    """Return an evenly spaced sample of the faster half of the builds that run the pass `name`.

    Builds with fusion on are preferred.
    """
    eligible = [build for build in builds if not name or name in build.costs[1].stages]
    eligible = [build for build in eligible if build.variant.fusion is Fusion.ON] or eligible
    median = sorted(build.costs[1].seconds for build in eligible)[len(eligible) // 2]
    fast = [build for build in eligible if build.costs[1].seconds <= median]
    return fast[:: max(len(fast) // _MAX_PAIRS, 1)]


def compare_compile_costs(
    workers: Sequence[Worker], cases: Sequence[Case], builds: Sequence[BuildCosts], budget: Budget
) -> CompileChange | None:
    """Return the overall ratios of `builds`, and the passes that are slower in any of them."""
    if not builds:
        return None
    sampler, all_costs = _PassSampler(workers, cases, budget), [build.costs for build in builds]
    # Each schedule has its own passes, so the screening includes one build of each.
    representatives = [
        _select_fast_builds([build for build in builds if build.variant.schedule is schedule])[0]
        for schedule in dict.fromkeys(build.variant.schedule for build in builds)
    ]
    screening = sampler.collect(representatives, False, StoppingRule(max_attempts=_SCREENING_PAIRS))
    candidates = find_candidate_passes([build.costs for build in screening])
    if len(builds) >= _MIN_BUILDS_FOR_SCREENING:
        candidates += find_candidate_passes(all_costs)
    # Passes that run in the same builds are confirmed together.
    groups: dict[tuple[bool, ...], list[str]] = {}
    for name in dict.fromkeys(candidates):
        groups.setdefault(tuple(name in new.stages for _, new in all_costs), []).append(name)
    slower = [
        change
        for names in groups.values()
        for change in sampler.confirm_passes(names, _select_fast_builds(builds, names[0]))
    ]
    for name, index, median_ratio in find_outliers(all_costs)[:_MAX_OUTLIERS]:
        for change in sampler.confirm_passes([name], [builds[index]]):
            if (change.ratio.low or 0) > median_ratio * _PASS_THRESHOLDS.final_equivalence_bound:
                slower.append(replace(change, other_cases_ratio=median_ratio))
    time, memory = (
        compute_ratio([_get_pair(name, costs) for costs in all_costs], _OVERALL_THRESHOLDS)
        for name in QUANTITIES
    )
    return CompileChange(time, memory, tuple(slower))
