import math

import numpy as np

from tvmbench.analysis.history_levels import PairSources, find_level


def find_ratios(true_ratio, levels, neighbour, link_bias=1, first_bias=1, second_bias=1):
    """Return the level of 50 simulated commits. A bias affects one link or one TVM process."""
    rng = np.random.default_rng(0)

    def make_source(bias):
        return lambda: (1, true_ratio * bias * math.exp(rng.normal(0, 0.005)))

    sources = PairSources(*map(make_source, (first_bias * link_bias, first_bias, second_bias)))
    searches = (find_level(sources, [], levels, neighbour) for _ in range(50))
    return [search.level and search.level.ratio for search in searches]


def test_unchanged_program_gets_exact_level_of_neighbour():
    assert set(find_ratios(1.05, {1: 0, 1.05: 0.003}, 1.05)) == {1.05}


def test_two_percent_is_new_level():
    assert sum(1.013 < (ratio or 0) < 1.027 for ratio in find_ratios(1.02, {1: 0}, 1)) >= 48


def test_reverted_step_returns_to_previous_level():
    assert set(find_ratios(1, {1: 0, 1.05: 0.003}, 1.05)) == {1}


def test_biased_link_is_no_step_even_if_it_matches_another_level():
    assert set(find_ratios(1, {1: 0, 1.03: 0.003}, 1, link_bias=1.03)) == {1}


def test_imprecise_level_causes_no_step():
    assert set(find_ratios(2, {1: 0, 2.04: 0.025}, 2.04)) == {2.04}


def test_biased_tvm_process_is_no_step():
    assert set(find_ratios(1, {1: 0}, 1, first_bias=1.05)) == {1}
    assert set(find_ratios(1.02, {1: 0}, 1, second_bias=1.03)) <= {None, 1}


def test_rejected_samples_leave_gap_and_keep_stored_pairs():
    search = find_level(PairSources(*[lambda: None] * 3), [(1, 1.1)], {1: 0}, 1)
    assert search == (None, [(1, 1.1)])
