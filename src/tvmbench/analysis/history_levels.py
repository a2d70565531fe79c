"""Assigns a commit to one of its series' levels, or to a new level.

A level is a time ratio to the anchor, the fixed commit that all commits of a series are timed
against. A commit that does not differ from its neighbour gets exactly the neighbour's level, so a
series is flat between steps. Small drifts still accumulate into a step, since the anchor is fixed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvmbench.analysis.ratio_estimate import Estimate, Pair, Thresholds
from tvmbench.analysis.sampler import Recording, Sampler, Source, StoppingRule, map_source
from tvmbench.analysis.sequential_test import measure_ratio
from tvmbench.model.change import Verdict

STEP = Thresholds(1.01, 1.015, 1.02, timeout=6, alpha=0.002, trim_fraction=0.2)
COMPILE_STEP = replace(STEP, min_change=1.04, equivalence_bound=1.07, final_equivalence_bound=1.08)
_REPLICATION = StoppingRule[Pair](lambda _: True, min_count=4, max_attempts=16)
# Two TVM processes may disagree about the size of a step by this fraction of it.
_MAX_DISAGREEMENT_FRACTION = 0.2
# Maps a timeout in seconds to the target interval half-width, as a multiple of log(min_change).
_REFINEMENT_TARGETS = {1: 0.4, 8: 1.5}


class PairSources(NamedTuple):
    """Sources of (anchor time, commit time) pairs, each with a different address layout."""

    checked: Source[Pair]
    """The programs as they were linked for their checks."""
    relinked: Source[Pair]
    """The programs at other addresses."""
    restarted: Source[Pair]
    """The programs at other addresses, in separately started TVM processes."""


class Level(NamedTuple):
    ratio: float
    margin: float
    """The half-width of the confidence interval of log(ratio)."""


class LevelSearch(NamedTuple):
    level: Level | None
    """None if the measurement was inconclusive, which leaves a gap in the series."""
    pairs: Sequence[Pair]
    """The pairs that support `level`. If `level` is None, the next attempt's `stored_pairs`."""


def find_level(
    sources: PairSources,
    stored_pairs: Sequence[Pair],
    levels: Mapping[float, float],
    neighbour: float,
    step: Thresholds = STEP,
) -> LevelSearch:
    """Measure a commit against `neighbour`, the ratio of the nearest commit in the series.

    `levels` maps each existing ratio to its margin. `stored_pairs` come from an earlier attempt.
    """
    min_step = math.log(step.min_change)
    restarted = Recording(sources.restarted, stored_pairs)
    verdict = _compare_with_level(
        sources.checked, restarted.replay(), Level(neighbour, levels[neighbour]), step
    )
    if verdict is Verdict.INCONCLUSIVE:
        return LevelSearch(None, restarted.samples)
    if verdict is Verdict.SAME:
        return LevelSearch(Level(neighbour, levels[neighbour]), restarted.samples)

    # The addresses of TVM's libraries bias all pairs of one TVM process, so two must agree.
    replication = Sampler().collect(sources.relinked, _REPLICATION)
    if len(replication) < _REPLICATION.min_count:
        return LevelSearch(None, restarted.samples)
    first, second = (_estimate_level(pairs, step) for pairs in (restarted.samples, replication))
    step_size = abs(math.log(first.ratio / neighbour))
    tolerance = max(
        min_step, math.hypot(first.margin, second.margin), _MAX_DISAGREEMENT_FRACTION * step_size
    )
    if abs(math.log(first.ratio / second.ratio)) > tolerance:
        return LevelSearch(None, ())  # either process may be the biased one

    pairs = _refine_estimate(sources.relinked, restarted.samples + replication, step)
    measured = _estimate_level(pairs, step)
    distance, nearest = min((abs(math.log(measured.ratio / ratio)), ratio) for ratio in levels)
    is_new = distance > max(min_step, math.hypot(measured.margin, levels[nearest]))
    return LevelSearch(measured if is_new else Level(nearest, levels[nearest]), pairs)


def _compare_with_level(
    source: Source[Pair], confirmation_source: Source[Pair], level: Level, step: Thresholds
) -> Verdict:
    """Test a commit against `level`, with thresholds that are widened by the level's own margin."""
    widening = math.exp(max(2 * level.margin - math.log(step.min_change), 0))
    thresholds = replace(
        step,
        min_change=step.min_change * widening,
        equivalence_bound=step.equivalence_bound * widening,
        final_equivalence_bound=step.final_equivalence_bound * widening,
    )

    def scale_base(pair: Pair) -> Pair:
        return pair[0] * level.ratio, pair[1]

    screening, confirmation = (map_source(scale_base, s) for s in (source, confirmation_source))
    return measure_ratio(screening, thresholds, confirmation).verdict


def _estimate_level(pairs: Sequence[Pair], step: Thresholds) -> Level:
    estimate = Estimate.from_pairs(pairs, step.trim_fraction)
    return Level(math.exp(estimate.log_ratio), estimate.compute_margin())


def _refine_estimate(source: Source[Pair], pairs: list[Pair], step: Thresholds) -> list[Pair]:
    """Return `pairs` with further pairs from `source`, as `_REFINEMENT_TARGETS` require."""
    sampler = Sampler()

    def is_precise(new_pairs: Sequence[Pair]) -> bool:
        margin = _estimate_level([*pairs, *new_pairs], step).margin
        return all(
            margin <= multiple * math.log(step.min_change) or sampler.seconds_spent >= timeout
            for timeout, multiple in _REFINEMENT_TARGETS.items()
        )

    rule = StoppingRule(is_precise, timeout=max(_REFINEMENT_TARGETS))
    return pairs if is_precise([]) else pairs + sampler.collect(source, rule)
