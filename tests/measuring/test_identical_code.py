"""Identical code is timed unless the probes bound it, and is suspected only after a slowdown."""

import pytest

from tvmbench.analysis.runtime_costs import PROBES
from tvmbench.measuring.identical_code import IdenticalCodePolicy, IdenticalProgram
from tvmbench.measuring.runtime_probes import RuntimeProbes
from tvmbench.model.change import Policy, Ratio, Verdict
from tvmbench.model.result import CHECKS, PARALLEL_LAUNCH, Result, Status
from tvmbench.model.variant import select_variants

(TWO_THREADS,) = select_variants(fusion=["on"], schedule=["tuned"], threads=[2])
RESULT = Result("case", TWO_THREADS, Status.PASS, CHECKS, runtime_calls={PARALLEL_LAUNCH: 20})
PROGRAM = IdenticalProgram.from_results(RESULT, RESULT, Policy())
PAIRS = ((2e-6, 2e-6),)


def make_policy(probe_ratio):
    probes = RuntimeProbes(workers=None)
    probes._ratios = dict.fromkeys(PROBES, probe_ratio)
    return IdenticalCodePolicy(probes)


@pytest.mark.parametrize(
    ("ratio", "is_suspected"),
    [
        (Ratio(Verdict.SAME, 1.04, 1.02, 1.06, PAIRS), False),
        (Ratio(Verdict.INCONCLUSIVE, 1.1, 0.7, 1.7, PAIRS), False),
        (Ratio(Verdict.INCONCLUSIVE), False),
        (Ratio(Verdict.INCONCLUSIVE, 2, 1.3, 3, PAIRS), True),
        (Ratio(Verdict.SLOWER, 1.3, 1.2, 1.4, PAIRS), True),
    ],
)
def test_only_slower_probe_makes_identical_code_suspected(ratio, is_suspected):
    policy = make_policy(ratio)
    assert policy.needs_timing(PROGRAM)
    assert policy.is_suspected(PROGRAM) is is_suspected


def test_without_probes_first_caller_of_runtime_function_is_timed():
    policy = IdenticalCodePolicy(None)
    assert [policy.needs_timing(PROGRAM) for _ in range(2)] == [True, False]


def test_slowdown_that_probes_do_not_explain_has_every_program_timed():
    policy = make_policy(Ratio(Verdict.SAME, 1, 0.99, 1.01, PAIRS))
    assert not policy.needs_timing(PROGRAM)
    policy.record_ratio(PROGRAM, Ratio(Verdict.SLOWER, 1.2, 1.1, 1.3, ((1e-3, 1.2e-3),)), Policy())
    assert (policy.needs_timing(PROGRAM), policy.is_suspected(PROGRAM)) == (True, True)
