"""Samples (base, new) measurement pairs until a sequential test gives a verdict on new / base."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvmbench.analysis.ratio_estimate import Estimate, Pair, Thresholds, compute_ratio
from tvmbench.analysis.sampler import Sampler, Source, StoppingRule
from tvmbench.model.change import Ratio, Verdict

_MIN_SCREENING_PAIRS, _MIN_CONFIRMATION_PAIRS = 4, 4
# Two stages whose log ratios differ by this factor have not measured the same change.
_MAX_STAGE_DISAGREEMENT = 3
# Unless the budget forbids it, even a slow program gets this many attempts before the timeout.
_MIN_ATTEMPTS = 12
_LIKELY_CHANGE_TIMEOUT_FACTOR = 3
# An 80% confidence interval determines whether sampling continues. It never decides a verdict.
_STEERING_ALPHA = 0.2
# The sequential test is two-sided, so this is an error rate of 1% for one direction.
_ONE_SIDED_ALPHA, _MAX_ONE_SIDED_ATTEMPTS = 0.02, 12


def measure_ratio(
    source: Source[Pair],
    thresholds: Thresholds,
    confirmation_source: Source[Pair] | None = None,
    limit: float = math.inf,
    budget: float = math.inf,
) -> Ratio:
    """Screen with `source`, and confirm an apparent change with `confirmation_source`.

    The two sources should have independent biases, and a change must appear in both. Sampling
    continues while the estimate is below `limit`, the ratio that fails the comparison, but its
    confidence interval includes `limit`. No sample starts that would end after `budget` seconds.
    """
    start_time, test = time.monotonic(), _TwoStageTest(Sampler(budget), thresholds, limit)
    ratio = test.run(source, confirmation_source or source)
    return replace(ratio, seconds_spent=time.monotonic() - start_time)


class _TwoStageTest:
    def __init__(self, sampler: Sampler, thresholds: Thresholds, limit: float) -> None:
        self._sampler, self._thresholds, self._limit = sampler, thresholds, limit

    def run(self, source: Source[Pair], confirmation_source: Source[Pair]) -> Ratio:
        screening = self._collect(
            source,
            _MIN_SCREENING_PAIRS,
            lambda pairs: self._is_candidate(pairs) or self._is_decided(pairs),
        )
        if len(screening) < _MIN_SCREENING_PAIRS:
            return self._make_inconclusive(screening)
        if not self._is_candidate(screening):
            return compute_ratio(screening, self._thresholds)
        confirmation = self._collect(
            confirmation_source,
            _MIN_CONFIRMATION_PAIRS,
            lambda pairs: self._is_decided(self._combine(screening, pairs)),
        )
        if len(confirmation) < _MIN_CONFIRMATION_PAIRS:
            return self._make_inconclusive(screening + confirmation)
        ratio = compute_ratio(self._combine(screening, confirmation), self._thresholds)
        if ratio.changed and not self._is_reproduced(screening, confirmation):
            # The screening was either noisy, or free of a bias that the confirmation has.
            screening = self._collect(
                source,
                _MIN_CONFIRMATION_PAIRS,
                lambda pairs: self._is_reproduction_decided(pairs, confirmation),
            )
            if len(screening) < 2 or not self._is_reproduced(screening, confirmation):
                return self._make_inconclusive(screening + confirmation)
        return ratio

    def _collect(
        self, source: Source[Pair], min_count: int, is_decided: Callable[[Sequence[Pair]], bool]
    ) -> list[Pair]:
        rule = StoppingRule(
            is_decided,
            min_count,
            timeout=self._thresholds.timeout,
            get_timeout_factor=self._get_timeout_factor,
            attempts_before_timeout=_MIN_ATTEMPTS,
        )
        return self._sampler.collect(source, rule)

    def _estimate(self, pairs: Sequence[Pair]) -> Estimate:
        return Estimate.from_pairs(pairs, self._thresholds.trim_fraction)

    def _make_inconclusive(self, pairs: Sequence[Pair]) -> Ratio:
        return replace(compute_ratio(pairs, self._thresholds), verdict=Verdict.INCONCLUSIVE)

    def _is_candidate(self, pairs: Sequence[Pair]) -> bool:
        return abs(self._estimate(pairs).log_ratio) > math.log(self._thresholds.min_change)

    def _is_decided(self, pairs: Sequence[Pair]) -> bool:
        """Return whether `pairs` give a verdict, and show on which side of `limit` the ratio is."""
        estimate = self._estimate(pairs)
        value, _, high = estimate.compute_interval()
        distance = abs(estimate.log_ratio - math.log(self._limit))
        is_near_limit = distance < estimate.compute_margin(_STEERING_ALPHA)
        is_early = self._sampler.seconds_spent < self._thresholds.timeout / 2
        if value < self._limit <= high or (is_near_limit and is_early):
            return False
        return estimate.get_verdict(self._thresholds) is not Verdict.INCONCLUSIVE

    def _get_timeout_factor(self, pairs: Sequence[Pair]) -> float:
        """Return the timeout multiplier: above 1 if `pairs` are few or likely to show a change."""
        if len(pairs) < _MIN_CONFIRMATION_PAIRS:
            return _LIKELY_CHANGE_TIMEOUT_FACTOR
        estimate = self._estimate(pairs)
        noise = min(
            estimate.compute_margin(_STEERING_ALPHA),
            math.log(self._thresholds.final_equivalence_bound),
        )
        is_likely = abs(estimate.log_ratio) > noise and self._is_candidate(pairs)
        return _LIKELY_CHANGE_TIMEOUT_FACTOR if is_likely else 1

    def _is_reproduced(self, pairs: Sequence[Pair], reference: Sequence[Pair]) -> bool:
        """Return whether `pairs` show over a third of the change that `reference` shows."""
        log_ratio, expected = (self._estimate(stage).log_ratio for stage in (pairs, reference))
        return log_ratio / (expected or math.inf) > 1 / _MAX_STAGE_DISAGREEMENT

    def _is_reproduction_decided(self, pairs: Sequence[Pair], reference: Sequence[Pair]) -> bool:
        estimate = self._estimate(pairs)
        cutoff = self._estimate(reference).log_ratio / _MAX_STAGE_DISAGREEMENT
        return abs(estimate.log_ratio - cutoff) > estimate.compute_margin(_STEERING_ALPHA)

    def _combine(self, screening: Sequence[Pair], confirmation: Sequence[Pair]) -> Sequence[Pair]:
        """Return both stages' pairs, or only `confirmation` if they disagree or it is decisive."""
        is_consistent = self._is_reproduced(screening, confirmation) and self._is_reproduced(
            confirmation, screening
        )
        if is_consistent and not self._is_decided(confirmation):
            return [*screening, *confirmation]
        return confirmation


def confirm_ratio_above(source: Source[Pair], bound: float) -> Ratio | None:
    """Return the ratio if a sequential test shows it to exceed `bound`, and otherwise None.

    Sampling stops as soon as at least half of the pairs are within `bound`.
    """

    def is_confirmed(pairs: Sequence[Pair]) -> bool:
        if len(pairs) < _MIN_SCREENING_PAIRS:
            return False
        estimate = Estimate.from_pairs(pairs)
        return estimate.is_significant(estimate.log_ratio - math.log(bound), _ONE_SIDED_ALPHA)

    def is_decided(pairs: Sequence[Pair]) -> bool:
        within_count = sum(new / base <= bound for base, new in pairs)
        return 2 * within_count >= len(pairs) or is_confirmed(pairs)

    pairs = Sampler().collect(
        source, StoppingRule(is_decided, max_attempts=_MAX_ONE_SIDED_ATTEMPTS)
    )
    if not is_confirmed(pairs):
        return None
    return Ratio(Verdict.SLOWER, *Estimate.from_pairs(pairs).compute_interval(), tuple(pairs))
