from dataclasses import replace

import pytest

from tvmbench.analysis.gates import apply_policy
from tvmbench.model.change import Change, Policy, Ratio, Verdict
from tvmbench.model.outcome import get_exit_status
from tvmbench.model.variant import VARIANTS


def get_status(*ratios, metrics=None, policy=None):
    changes = (Change("", VARIANTS[0], metrics=metrics or {}, measures={"time": r}) for r in ratios)
    return get_exit_status(apply_policy(change, policy or Policy()).outcome for change in changes)


@pytest.mark.parametrize(
    ("ratio", "status"),
    [
        (Ratio(Verdict.INCONCLUSIVE), 0),
        (Ratio(Verdict.INCONCLUSIVE, 1.2, 0.9, 1.6, ((1e-3, 1.2e-3),)), 0),
        (Ratio(Verdict.INCONCLUSIVE, 1.6, 1.2, 2.1, ((1e-3, 1.6e-3),)), 3),
    ],
)
def test_identical_code_is_undecided_only_if_its_time_has_moved(ratio, status):
    assert get_status(ratio, ratio, Ratio(Verdict.SAME)) == status


@pytest.mark.parametrize(
    ("ratio", "status"),
    [
        (Ratio(Verdict.INCONCLUSIVE), 3),
        (Ratio(Verdict.INCONCLUSIVE, 1.9, 0.9, 4), 3),
        (Ratio(Verdict.INCONCLUSIVE, 1.0, 0.96, 1.04), 0),
        (Ratio(Verdict.SLOWER, 1.04, 1.02, 1.06), 3),
        (Ratio(Verdict.SLOWER, 1.03, 1.02, 1.04), 0),
        (Ratio(Verdict.SLOWER, 1.07, 1.06, 1.08), 1),
    ],
)
def test_changed_code_must_be_shown_to_stay_under_the_gate(ratio, status):
    ratios, changed = [ratio, *[Ratio(Verdict.SAME, 1, 0.99, 1.01)] * 9], {"code_hash": ("a", "b")}
    assert get_status(*ratios, metrics=changed) == status
    assert get_status(*ratios, metrics=changed, policy=Policy(("checks",))) == 0


@pytest.mark.parametrize(
    ("seconds", "metrics", "status"),
    [(2.4e-6, {}, 0), (2.6e-6, {}, 1), (1e-6, {"code_hash": "ab"}, 1)],
)
def test_identical_code_fails_only_if_half_a_microsecond_slower(seconds, metrics, status):
    ratio = Ratio(Verdict.SLOWER, 1.2, 1.19, 1.21, ((seconds, 1.2 * seconds),))
    assert get_status(ratio, metrics=metrics) == status


@pytest.mark.parametrize(("suspected", "status"), [(False, 0), (True, 3)])
def test_one_suspected_program_makes_comparison_unverified(suspected, status):
    inconclusive = Change("", VARIANTS[0], measures={"time": Ratio(Verdict.INCONCLUSIVE)})
    same = replace(inconclusive, measures={"time": Ratio(Verdict.SAME, 1, 0.99, 1.01)})
    changes = [replace(inconclusive, suspected=suspected), same, same]
    assert get_exit_status(apply_policy(change, Policy()).outcome for change in changes) == status
