"""A `known` row matches the failure that it records, and no other."""

import pytest
from support import make_case_toml

from tvmbench.analysis.changes import compare_results
from tvmbench.case.load import load_cases
from tvmbench.model.result import Status

RAISES = "{ fails = 'compile', seen.compile = 'planted in the compiler' }"
DOUBLED = "{ fails = 'values', seen.values = '1 of 2 wrong, the first is 2' }"


def make_relu_case(fault, known=""):
    passes = f"passes = [\"Plant('{fault}')\"]" if fault else ""
    data = "{ type = 'float32[1, 2]', values = [1, -1] }"
    return f"[it]\ninputs.x = {data}\ngraph = 'nn.relu(x)'\n{passes}\nknown = [{known}]"


@pytest.fixture(autouse=True)
def short_timeout(worker, monkeypatch):
    monkeypatch.setattr(worker, "timeout", 4)


@pytest.mark.parametrize(
    ("fault", "known"),
    [
        ("compiler_raises", RAISES),
        ("compiler_raises", "{ fails = 'compile' }"),
        ("compiler_crashes", "{ fails = 'compile', seen.compile = ['SIGABRT', 'SIGSEGV'] }"),
        ("doubled", DOUBLED),
        ("tripled", "{ fails = 'values' }"),
    ],
)
def test_known_row_matches_recorded_failure(check, fault, known):
    assert check(make_relu_case(fault, known))[0].status is Status.KNOWN


@pytest.mark.parametrize(
    ("fault", "known", "mismatch_reason"),
    [
        ("compiler_crashes", RAISES, "has another symptom"),
        ("compiler_asks_for_a_petabyte", RAISES, "has another symptom"),
        ("tripled", DOUBLED, "has another symptom"),
        ("doubled", DOUBLED.replace("is 2", "is 2.5"), "has another symptom"),
        ("compiler_crashes", "{ fails = 'compile' }", "excuses a crash only if"),
        ("compiler_hangs", "{ fails = 'compile' }", "excuses a hang only if"),
        ("segfault", "{ fails = 'run' }", "excuses a crash only if"),
    ],
)
def test_known_row_rejects_other_failure_of_same_check(check, fault, known, mismatch_reason):
    (result,) = check(make_relu_case(fault, known))
    assert result.status is Status.FAIL
    assert mismatch_reason in result.findings[0].evidence[0]


def test_bundled_known_rows_record_all_symptoms():
    rows = [(case.id, row) for case in load_cases() for row in case.known]
    assert rows
    assert [name for name, row in rows if set(row.fails) != set(row.seen)] == []


@pytest.mark.parametrize(
    ("before", "after", "known", "broke", "fixed"),
    [
        ("compiler_raises", "doubled", RAISES, ("values",), ()),
        ("compiler_raises", "compiler_crashes", "", ("compile",), ()),
        ("doubled", "tripled", DOUBLED, ("values",), ()),
        ("doubled", "doubled", DOUBLED, (), ()),
        ("compiler_raises", "", RAISES, (), ("compile",)),
    ],
)
def test_replaced_failure_is_regression(check, before, after, known, broke, fixed):
    change = compare_results(
        *check(make_relu_case(before, known)), *check(make_relu_case(after, known))
    )
    assert (change.newly_failed, change.fixed) == (broke, fixed)


@pytest.mark.parametrize("known", ["known = [{ fails = 'kernels', seen.kernels = 2 }]", ""])
def test_count_that_moves_further_from_its_expectation_is_a_regression(check, known):
    graph = "exp(abs(negative(sum(exp(abs(negative(x))), axis=1))))"
    fused, unfused = check(make_case_toml(graph, "8, 64", f"expect.kernels = 1\n{known}"), "on off")
    assert compare_results(fused, unfused).newly_failed == ("kernels",)
    assert compare_results(unfused, fused).newly_failed == ()
