import numpy as np
import pytest

from tvmbench.analysis.steps import add_steps
from tvmbench.model.saved import Series
from tvmbench.model.variant import VARIANTS


def find_steps(quantity, *histories):
    annotated = add_steps([Series("a/b", VARIANTS[0], quantity, values) for values in histories])
    return [
        [(step.since, step.at, step.is_persistent) for step in series.steps] for series in annotated
    ]


def add_noise(seed, levels, scatter):
    return list(
        np.array(levels) * np.exp(np.random.default_rng(seed).normal(0, scatter, len(levels)))
    )


def test_any_change_in_a_metric_is_a_step_even_across_a_gap():
    assert find_steps("kernels", [30, None, 31, 31], [0, 1, 0], [2, 2, 2]) == [
        [(0, 2, True)],
        [(0, 1, False), (1, 2, True)],
        [],
    ]


@pytest.mark.parametrize("commits", [3, 20, 200])
def test_noise_is_no_step(commits):
    assert not any(
        find_steps("time", *(add_noise(seed, [1e-3] * commits, 0.1) for seed in range(50)))
    )


def test_large_step_shows_among_three_releases():
    assert find_steps("time", [8e-6, 8.4e-6, 29e-6]) == [[(1, 2, True)]]


def test_small_step_shows_in_a_long_history():
    assert find_steps("time", add_noise(0, [1] * 60 + [1.1] * 40, 0.02)) == [[(59, 60, True)]]


def test_reverted_slowdown_does_not_persist():
    (annotated,) = find_steps("time", add_noise(0, [1] * 30 + [2] * 10 + [1] * 30, 0.02))
    assert annotated[0] == (29, 30, False)


def test_paired_times_step_exactly_and_other_scales_only_beyond_the_noise():
    values = [1.04, 0.98, 1.0, 1.0, 1.02, None, 1.02, 1.05, 1.05]
    scales = {1.0: "a", 1.02: "a", 1.05: "b"}
    (annotated,) = add_steps([Series("a/b", VARIANTS[0], "time", values, scales=scales)])
    assert [(step.since, step.at, step.is_persistent) for step in annotated.steps] == [(3, 4, True)]
    assert annotated.unpaired == [0, 1]
