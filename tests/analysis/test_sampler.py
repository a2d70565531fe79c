import itertools
from types import SimpleNamespace

import pytest

from tvmbench.analysis import sampler as sampler_module
from tvmbench.analysis.sampler import Recording, Sampler, StoppingRule


@pytest.fixture
def source(monkeypatch):
    """A source of 1, 2, 3, ... in which each sample takes one second of a simulated clock."""
    samples = []
    monkeypatch.setattr(sampler_module, "time", SimpleNamespace(monotonic=lambda: len(samples)))
    return lambda: samples.append(len(samples) + 1) or samples[-1]


@pytest.mark.parametrize(
    ("rule", "expected_count"),
    [
        (StoppingRule(lambda samples: samples[-1] >= 5), 5),
        (StoppingRule(lambda _: True, min_count=3), 3),
        (StoppingRule(max_attempts=4), 4),
        (StoppingRule(timeout=2.5), 3),
        (StoppingRule(timeout=0, attempts_before_timeout=6), 6),
        (StoppingRule(timeout=2.5, get_timeout_factor=lambda _: 3), 8),
    ],
)
def test_stopping_rule_conditions(source, rule, expected_count):
    assert Sampler().collect(source, rule) == list(range(1, expected_count + 1))


def test_budget_covers_all_stages_and_overrides_min_count(source):
    sampler = Sampler(budget=4.5)
    assert sampler.collect(source, StoppingRule(max_attempts=3)) == [1, 2, 3]
    assert sampler.collect(source, StoppingRule(min_count=9, attempts_before_timeout=9)) == [4]


def test_only_consecutive_rejections_stop_sampling():
    samples = itertools.chain([None] * 11, [1], [None] * 11, [2], [None] * 12, [3])
    assert Sampler().collect(samples.__next__, StoppingRule()) == [1, 2]


def test_recording_replays_stored_samples_before_taking_new_ones():
    recording = Recording(iter([None, 2, 3]).__next__, [1])
    first, second = recording.replay(), recording.replay()
    assert [first() for _ in range(3)] == [1, None, 2]
    assert [second() for _ in range(3)] == [1, 2, 3] == recording.samples
