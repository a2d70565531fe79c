import pytest
from support import make_case_toml

from tvmbench.analysis.checks import apply_expectations
from tvmbench.case.load import load_file
from tvmbench.model.messages import Installation
from tvmbench.model.outcome import get_exit_status
from tvmbench.model.result import CHECKS, Finding, Result, Status
from tvmbench.model.variant import VARIANTS
from tvmbench.releases import matches_release


@pytest.fixture
def verdict(case_file):
    def apply_rows(rows, version="0.26.0", published=True, findings=(), **metrics):
        (case,) = load_file(case_file(make_case_toml("exp(x)", extra=rows)))
        tvm = Installation(version, None, "", 0, "", "", "", (), published)
        checked = ("compile",) if findings else CHECKS
        metrics = {} if findings else {"copy_kernels": 0, "kernels": 1, "rewrites": []} | metrics
        result = Result(case.id, VARIANTS[0], Status.SKIP, checked, findings, metrics=metrics)
        return apply_expectations(case, result, tvm)

    return apply_rows


@pytest.mark.parametrize(
    ("rows", "metrics", "failed"),
    [
        ("", {}, ()),
        ("", {"copy_kernels": 1}, ("copy_kernels",)),
        ("{ copy_kernels = '<=1' }", {"copy_kernels": 1}, ()),
        ("{ fusion = 'off', copy_kernels = 1 }", {"copy_kernels": 1}, ("copy_kernels",)),
        ("{ kernels = '>=2' }, { kernels = '<=3' }", {}, ("kernels",)),
        ("{ kernels = 2 }, { fusion = 'on', kernels = 1 }", {}, ()),
        ("{ rewrites = 'a' }", {"rewrites": ["a", "b"]}, ()),
        (
            "{ rewrites = 'a' }, { fusion = 'on', rewrites = 'b' }",
            {"rewrites": ["b"]},
            ("rewrites",),
        ),
        ("{ rewrites = 'not a' }", {"rewrites": ["a"]}, ("rewrites",)),
        ("{ rewrites = [] }", {"rewrites": ["a"]}, ("rewrites",)),
    ],
)
def test_expectations(verdict, rows, metrics, failed):
    assert verdict(f"expect = [{rows}]", **metrics).failed == failed


KNOWN = "[[it.known]]\nfails = ['copy_kernels']\nseen.copy_kernels = 2\ntvm = '>=0.26,<=0.27.0'\n"


@pytest.mark.parametrize(
    ("version", "copies", "status"),
    [
        ("0.26.0", 2, "known"),
        ("0.26.0", 1, "known"),
        ("0.26.0", 3, "fail"),
        ("0.25.0", 2, "fail"),
        ("0.27.0.post1", 2, "known"),
        ("0.26.dev81+gabc", 2, "known"),
        ("0.28.dev0", 2, "fail"),
    ],
)
def test_known_row_matches_only_its_versions_and_severity(verdict, version, copies, status):
    assert verdict(KNOWN, version, copy_kernels=copies).status == status


def test_known_row_matches_commits_before_the_fixed_release(verdict):
    row = KNOWN.replace("<=0.27.0", "<0.27")
    statuses = [verdict(row, v, copy_kernels=2).status for v in ("0.27.dev28", "0.27.0.post1")]
    assert statuses == ["known", "fail"]
    assert not verdict(row, "0.27.dev28", copy_kernels=0).stale


def test_known_row_does_not_match_another_check(verdict):
    result = verdict("expect = [{ kernels = 5 }]\n" + KNOWN, copy_kernels=2)
    assert (result.status, result.failed) == ("fail", ("copy_kernels", "kernels"))


@pytest.mark.parametrize(
    ("more", "published", "status"),
    [("", True, "fail"), ("", False, "pass"), ("strict = false", True, "pass")],
)
def test_stale_known_row_reports_its_line(verdict, more, published, status):
    result = verdict(KNOWN + more, published=published)
    assert result.status == status
    assert "mine.toml:4: copy_kernels no longer failing" in result.stale[0]


def test_unperformed_check_does_not_make_row_stale(verdict):
    rows = KNOWN + "[[it.known]]\nfails = 'compile'"
    result = verdict(rows, findings=(Finding("compile", "raised"),))
    assert (result.status, result.stale) == ("known", ())


@pytest.mark.parametrize(
    ("statuses", "code"),
    [("pass known skip", 0), ("pass error fail", 1), ("pass error", 3), ("skip", 3), ("", 3)],
)
def test_exit_status(statuses, code):
    results = (Result("", VARIANTS[0], Status(status), CHECKS) for status in statuses.split())
    assert get_exit_status(result.outcome for result in results) == code


@pytest.mark.parametrize(
    ("version", "is_named"),
    [("0.27.0.post1", True), ("0.28.dev58", True), ("0.28.dev59", False), ("0.28.0rc0", False)],
)
def test_range_may_name_the_development_version_of_a_fix(version, is_named):
    assert matches_release(["<0.28.dev59"], version) == is_named
