"""Estimates the ratio new / base from paired measurements, and tests it against thresholds.

Each observation comes from one pair of fresh processes, because samples within a process share its
bias. The estimate is the trimmed mean of the log ratios, with the Tukey-McLaughlin interval.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvmbench.model.change import Ratio, Verdict

type Pair = tuple[float, float]
"""The base side's measurement and the new side's."""

_INTERVAL_ALPHA = 0.02
# The alpha of the sequential test that must also pass for sampling to stop early with `same`.
# It limits the probability of a false early stop to 5%.
_EARLY_EQUIVALENCE_ALPHA = 0.1
# The prior variance of the effect size, in standard deviations. The sequential test needs the
# fewest pairs for effects of about this size.
_EFFECT_VARIANCE = 6
# Keeps exp(margin) finite when there are only two pairs.
_MAX_MARGIN = 10


@dataclass(frozen=True)
class Thresholds:
    """The ratios, the timeout and the error rate that define a verdict."""

    min_change: float
    """A confirmed ratio beyond this factor is `slower` or `faster`."""
    equivalence_bound: float
    """An interval within this factor of 1 is `same`, and ends the sampling."""
    final_equivalence_bound: float
    """After the timeout, an interval within this factor of 1 is `same`."""
    timeout: float
    """The sampling timeout in seconds. It is tripled if the ratio is likely to be a change."""
    alpha: float = 0.01
    """The probability of confirming a change that does not exist, over all interim tests."""
    trim_fraction: float = 0.15
    """The fraction of the pairs that is trimmed from each tail."""


RUN_TIME = Thresholds(1.005, 1.01, 1.03, timeout=8)
SPOT_CHECK = Thresholds(1.02, 1.035, 1.04, timeout=2)
"""For identical machine code, whose ratio only has to be shown to be below `Policy.limit`."""
COMPILE_COST = Thresholds(1.05, 1.1, 1.15, timeout=2)


@dataclass(frozen=True)
class Estimate:
    """A trimmed mean of log ratios, and its standard error."""

    log_ratio: float
    standard_error: float
    degrees_of_freedom: int

    @classmethod
    def from_pairs(
        cls, pairs: Sequence[Pair], trim_fraction: float = Thresholds.trim_fraction
    ) -> Estimate:
        """Estimate from at least two `pairs`."""
        return cls(*_compute_trimmed_statistics(tuple(pairs), trim_fraction))

    def compute_margin(self, alpha: float = _INTERVAL_ALPHA) -> float:
        """Return the half-width of the 1 - `alpha` confidence interval of `log_ratio`."""
        from scipy.special import stdtrit

        quantile = float(stdtrit(self.degrees_of_freedom, 1 - alpha / 2))
        return min(quantile * self.standard_error, _MAX_MARGIN)

    def compute_interval(self) -> tuple[float, float, float]:
        """Return the ratio, and the low and high ends of its 98% confidence interval."""
        ratio, factor = math.exp(self.log_ratio), math.exp(self.compute_margin())
        return ratio, ratio / factor, ratio * factor

    def is_significant(self, excess: float, alpha: float) -> bool:
        """Test whether `excess`, the estimate's distance beyond a null value, is above zero.

        The statistic is the likelihood ratio of t, averaged over normally distributed effect sizes.
        Under the null hypothesis it is a martingale, so by Ville's inequality the probability that
        it ever reaches 1 / `alpha` is at most `alpha`. It may thus be tested after every pair.
        """
        t_squared = (max(excess, 0) / max(self.standard_error, 1e-12)) ** 2
        freedom, count = self.degrees_of_freedom, self.degrees_of_freedom + 1
        variance_ratio = 1 + count * _EFFECT_VARIANCE
        odds = (freedom + t_squared) / (freedom + t_squared / variance_ratio)
        return count * math.log(odds) - math.log(variance_ratio) >= -2 * math.log(alpha)

    def get_verdict(self, thresholds: Thresholds, is_final: bool = False) -> Verdict:
        size, min_size = abs(self.log_ratio), math.log(thresholds.min_change)
        if size > min_size:
            # Pairs from one TVM process share a systematic bias, so the null value is not 0.
            if not self.is_significant(size - min_size / 2, thresholds.alpha):
                return Verdict.INCONCLUSIVE
            return Verdict.SLOWER if self.log_ratio > 0 else Verdict.FASTER
        bound = thresholds.final_equivalence_bound if is_final else thresholds.equivalence_bound
        distance = math.log(bound) - size
        is_equivalent = distance > self.compute_margin() and (
            is_final or self.is_significant(distance, _EARLY_EQUIVALENCE_ALPHA)
        )
        return Verdict.SAME if is_equivalent else Verdict.INCONCLUSIVE


@functools.lru_cache(maxsize=16)  # a stopping rule evaluates the same pairs several times
def _compute_trimmed_statistics(
    pairs: tuple[Pair, ...], fraction: float
) -> tuple[float, float, int]:
    from scipy import stats  # a slow import, which `check` never needs

    log_ratios = [math.log(new / base) for base, new in pairs]
    trim_count = int(fraction * len(pairs))
    # SciPy's standard error assumes that exactly the given fraction is trimmed.
    exact_fraction = (trim_count + 1e-9) / len(pairs)
    return (
        float(stats.trim_mean(log_ratios, exact_fraction)),
        float(stats.mstats.trimmed_stde(log_ratios, (exact_fraction, exact_fraction))),
        len(pairs) - 2 * trim_count - 1,
    )


def compute_ratio(pairs: Sequence[Pair], thresholds: Thresholds) -> Ratio:
    """Return the ratio and the final verdict of `pairs`. Fewer than two are `INCONCLUSIVE`."""
    if len(pairs) < 2:
        value = next((new / base for base, new in pairs), None)
        return Ratio(Verdict.INCONCLUSIVE, value, pairs=tuple(pairs))
    estimate = Estimate.from_pairs(pairs, thresholds.trim_fraction)
    verdict = estimate.get_verdict(thresholds, is_final=True)
    return Ratio(verdict, *estimate.compute_interval(), tuple(pairs))
