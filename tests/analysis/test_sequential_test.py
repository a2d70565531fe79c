"""The error rates of the sequential tests, on seeded simulated pairs and without a timeout."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tvmbench.analysis import sampler
from tvmbench.analysis.ratio_estimate import RUN_TIME, Estimate
from tvmbench.analysis.sequential_test import confirm_ratio_above, measure_ratio
from tvmbench.model.change import Verdict

NO_TIMEOUT = replace(RUN_TIME, timeout=math.inf)
TRIAL_COUNT = 200


def make_source(rng, ratio, noise, outlier_rate=0.0, pair_count=40):
    """Return a source of `pair_count` pairs, after which every sample is rejected."""
    scales = (noise * (8 if rng.random() < outlier_rate else 1) for _ in range(pair_count))
    pairs = ((1.0, ratio * math.exp(rng.gauss(0, scale))) for scale in scales)
    return itertools.chain(pairs, itertools.repeat(None)).__next__


def count_verdicts(*arguments, thresholds=NO_TIMEOUT, **options):
    rng = random.Random(0)
    sources = (make_source(rng, *arguments, **options) for _ in range(TRIAL_COUNT))
    return Counter(measure_ratio(source, thresholds).verdict for source in sources)


@pytest.mark.parametrize("outlier_rate", [0, 0.05])
@pytest.mark.parametrize(
    ("ratio", "noise", "verdict", "min_rate"),
    [(1, 0.006, "same", 0.99), (1.01, 0.006, "slower", 0.9), (1 / 1.03, 0.01, "faster", 0.98)],
)
def test_correct_verdict_rate(ratio, noise, outlier_rate, verdict, min_rate):
    assert count_verdicts(ratio, noise, outlier_rate)[verdict] >= min_rate * TRIAL_COUNT


def test_false_positive_rate_holds_over_all_interim_tests():
    """Without a minimum change or an equivalence bound, only the t-test limits the rate."""
    bare = replace(NO_TIMEOUT, min_change=1, equivalence_bound=1, final_equivalence_bound=1)
    verdicts = count_verdicts(1, 0.02, thresholds=bare, pair_count=25)
    assert verdicts["slower"] + verdicts["faster"] <= RUN_TIME.alpha * TRIAL_COUNT


@pytest.mark.parametrize("biased_stage", [0, 1])
def test_bias_of_one_stage_is_rarely_confirmed(biased_stage):
    rng, changed_count = random.Random(0), 0
    for _ in range(TRIAL_COUNT):
        ratios = (1.03 if stage == biased_stage else 1 for stage in range(2))
        screening, confirmation = (make_source(rng, ratio, 0.006) for ratio in ratios)
        changed_count += measure_ratio(screening, NO_TIMEOUT, confirmation).changed
    assert changed_count <= RUN_TIME.alpha * TRIAL_COUNT


@pytest.mark.parametrize(
    ("ratio", "min_rate", "max_rate"), [(1.1, 0, 0.01), (1, 0, 0), (1.2, 0.95, 1)]
)
def test_one_sided_confirmation_rate(ratio, min_rate, max_rate):
    rng = random.Random(0)
    ratios = [confirm_ratio_above(make_source(rng, ratio, 0.02), 1.1) for _ in range(500)]
    assert min_rate <= sum(map(bool, ratios)) / len(ratios) <= max_rate


def test_one_sided_confirmation_stops_at_first_pair_within_bound():
    assert confirm_ratio_above(iter([(1, 1.05)]).__next__, 1.1) is None


def test_estimate_has_tukey_mclaughlin_standard_error():
    estimate = Estimate.from_pairs([(1, math.exp(x)) for x in (-9, 1, 2, 3, 4, 5, 30)])
    # The winsorized sample is 1, 1, 2, 3, 4, 5, 5, and its variance is 3.
    assert (estimate.log_ratio, estimate.degrees_of_freedom) == (pytest.approx(3), 4)
    assert estimate.standard_error == pytest.approx(math.sqrt(3 * 7) / 5)


def test_rejected_samples_are_inconclusive():
    assert measure_ratio(lambda: None, NO_TIMEOUT).verdict is Verdict.INCONCLUSIVE


def test_noise_at_timeout_is_inconclusive():
    pairs = iter([(1, 1.3), (1, 0.8)] * 9)
    assert measure_ratio(pairs.__next__, replace(RUN_TIME, timeout=0)).verdict == "inconclusive"


def test_change_must_appear_in_confirmation():
    assert measure_ratio(lambda: (1, 1.1), NO_TIMEOUT, lambda: (1, 1.0)).verdict is Verdict.SAME


def test_confirmation_far_larger_than_screening_is_inconclusive():
    ratio = measure_ratio(lambda: (1, 1.006), NO_TIMEOUT, lambda: (1, 1.1))
    assert ratio.verdict is Verdict.INCONCLUSIVE


def test_stage_that_starts_after_timeout_is_still_sampled(monkeypatch):
    """The screening's fourth pair is its twelfth attempt, and ends after the timeout."""
    clock = itertools.count()
    monkeypatch.setattr(sampler, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    screening = iter([None] * 8 + [(1, 1.1)] * 4)
    ratio = measure_ratio(screening.__next__, RUN_TIME, lambda: (1, 1.1))
    assert ratio.verdict is Verdict.SLOWER
