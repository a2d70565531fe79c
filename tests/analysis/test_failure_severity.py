"""A failure on both sides of a comparison does not hide a worse one."""

from dataclasses import replace

import pytest

from tvmbench.analysis.changes import compare_results
from tvmbench.model.result import CHECKS, Fault, Finding, Result, Status
from tvmbench.model.variant import VARIANTS

STRAY_READ = Finding("bounds", "relu reads element 96 of x, which has 96")
STRAY_WRITE = Finding("bounds", "relu writes element 96 of y, which has 96")
CRASH = Finding("run", "crashed with SIGABRT", kind=Fault.CRASH)
RACE = Finding("values", "relu has a race", kind=Fault.NONDETERMINISTIC)
WRONG_TYPE = Finding("values", "output should be float32[96]", kind=Fault.WRONG_TYPE)
LACKS_A, LACKS_B = (Finding("rewrites", f"expected a list with {n!r}, found []") for n in "ab")


def make_mismatch(*counts, error=1.0):
    message = f"{counts[0]:,} of 9,600 elements differ from NumPy"
    return Finding("values", message, mismatch_counts=counts, max_error=error)


def as_known(finding):
    return replace(finding, known="a defect with a recorded symptom")


def make_result(findings, code_hash):
    metrics = {"code_hash": code_hash}
    return Result("case", VARIANTS[0], Status.FAIL, CHECKS, tuple(findings), metrics=metrics)


@pytest.mark.parametrize(
    ("before", "after", "broke"),
    [
        ([make_mismatch(1)], [make_mismatch(1)], ()),
        ([make_mismatch(1)], [make_mismatch(9600)], ("values",)),
        ([make_mismatch(9600)], [make_mismatch(1)], ()),
        ([make_mismatch(1000)], [make_mismatch(1002)], ()),
        ([make_mismatch(1, 0)], [make_mismatch(1, 50)], ("values",)),
        ([make_mismatch(5, error=0.01)], [make_mismatch(5, error=100)], ("values",)),
        ([replace(make_mismatch(1), mismatch_counts=())], [make_mismatch(1200)], ("values",)),
        ([make_mismatch(1)], [WRONG_TYPE], ("values",)),
        ([WRONG_TYPE], [make_mismatch(1)], ()),
        ([make_mismatch(1)], [RACE, make_mismatch(1)], ("values",)),
        ([STRAY_READ], [STRAY_READ], ()),
        ([STRAY_READ], [STRAY_WRITE], ("bounds",)),
        ([STRAY_READ], [STRAY_READ.add_evidence([STRAY_WRITE.message])], ("bounds",)),
        ([as_known(STRAY_READ)], [as_known(STRAY_READ)] * 2, ("bounds",)),
        ([as_known(make_mismatch(5))], [as_known(make_mismatch(5, error=1e9))], ("values",)),
        ([STRAY_READ], [STRAY_READ, make_mismatch(96)], ("values",)),
        ([STRAY_READ], [STRAY_READ, CRASH], ("run",)),
        ([LACKS_A], [LACKS_A], ()),
        ([LACKS_A], [LACKS_A, LACKS_B], ("rewrites",)),
    ],
)
def test_changed_code_with_worse_failure_is_regression(before, after, broke):
    assert compare_results(make_result(before, "a"), make_result(after, "b")).newly_failed == broke


@pytest.mark.parametrize("cause", [STRAY_READ, RACE])
def test_undefined_behaviour_of_identical_code_is_no_regression(cause):
    base, new = make_result([cause], "a"), make_result([cause, make_mismatch(7)], "a")
    assert compare_results(base, new).newly_failed == ()


def test_mismatch_is_regression_if_base_agreed_with_weaker_reference():
    base = replace(make_result([], "a"), status=Status.UNVERIFIED, unverified=("values",))
    assert compare_results(base, make_result([make_mismatch(1)], "b")).newly_failed == ("values",)
