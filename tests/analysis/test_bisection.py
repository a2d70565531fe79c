import pytest

from tvmbench.analysis.bisection import find_first_bad

STEPS = list(range(306))


def search(first_bad, skipped, **options):
    tried = []

    def is_bad(step):
        tried.append(step)
        return None if step in skipped else step >= first_bad

    return list(find_first_bad(STEPS, is_bad, **options)), tried


@pytest.mark.parametrize("first_bad", [1, 150, 305])
def test_bisect_takes_logarithmic_number_of_steps(first_bad):
    candidates, tried = search(first_bad, ())
    assert (candidates, len(tried) <= 9) == ([first_bad], True)


def test_bisect_finds_commit_adjacent_to_skipped_range():
    assert search(290, range(1, 270))[0] == [290]


def test_bisect_stops_after_consecutive_skips():
    candidates, tried = search(100, range(1, 270))
    assert (100 in candidates, len(tried) < 25) == (True, True)


def test_bisect_tests_last_backport_first():
    def is_bad(step):
        return step < 200 or step >= 250

    assert list(find_first_bad(STEPS, is_bad, try_first=200)) == [250]


@pytest.mark.parametrize("first", range(1, 9))
def test_bisect_returns_range_around_skipped_steps(first):
    candidates = find_first_bad(range(9), lambda step: None if step in (4, 5) else step >= first)
    assert list(candidates) == ([4, 5, 6] if first in (4, 5, 6) else [first])
