"""Tests how the changes of a comparison are assigned to causes, and how they are worded."""

from dataclasses import replace

import pytest
from support import ROOT

from tvmbench.model.change import Change, Ratio, Verdict
from tvmbench.report import causes, comparison_text
from tvmbench.report.comparison_report import build_overview
from tvmbench.report.formatting import format_duration
from tvmbench.storage.result_files import load_results

CHANGED_CODE = {"metrics": {"code_hash": ("a", "b")}}
SLOWER = {"measures": {"time": Ratio(Verdict.SLOWER, 1.02, 1.01, 1.03, ((1.0, 1.02),))}}
UNRESOLVED = {"undecided": True, "suspected": True}


@pytest.fixture(scope="module")
def comparison():
    return load_results(ROOT / "tests/storage/format1/compare.json")


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"newly_failed": ("values",), "evidence": ("x",), "fixed": ("run",)}, ("check", "broke")),
        ({"evidence": ("x",), "fixed": ("run",), **CHANGED_CODE}, ("check", "failing")),
        ({"fixed": ("run",), **CHANGED_CODE}, ("check", "fixed")),
        ({"fixed": ("run",), **CHANGED_CODE, **SLOWER}, ("kernel", "slower")),
        ({**CHANGED_CODE, **UNRESOLVED}, ("kernel", "undecided")),
        ({"metrics": {"kernels": (1, 2)}, **UNRESOLVED}, ("runtime", "undecided")),
        ({"metrics": {"kernels": (1, 2)}}, ("metric", "changed")),
        (SLOWER, ("runtime", "slower")),
    ],
)
def test_highest_priority_rule_explains_change(
    comparison, monkeypatch, fields, expected, is_reversed
):
    if is_reversed:
        monkeypatch.setattr(causes, "_RULES", causes._RULES[::-1])
    change = Change("a/case", comparison.changes[0].variant, **fields)
    (cause,) = causes.find_causes(replace(comparison, changes=[change]))
    assert (cause.kind, cause.label) == expected


def test_counts_of_one_are_singular(comparison):
    text = comparison_text.format_report(comparison, build_overview(comparison), False, False)
    assert "1 case regressed (1 cause)" in text
    assert "0 of 1 program (1 case). Timed: 1 program." in text
    assert "1 variant compared: 1 regressed" in text


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(1234, "1230 s"), (0.9996, "1 s"), (0.01234, "12.3 ms"), (5e-10, "0.5 ns"), (None, "")],
)
def test_format_duration_has_no_exponent(seconds, expected):
    assert format_duration(seconds) == expected
