"""The pytest plugin, used from another repository."""

import json
from xml.etree import ElementTree

import pytest
from support import create_patched_tvm, history, make_case_toml

COPY = "flatten(nn.softmax(x))"
KNOWN = "known = [{ fails = 'copy_kernels', why = 'It copies.' }]"
ONE_VARIANT = ["-k", "on-stock-1"]


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it turns pytest-benchmark off
    cases = [
        make_case_toml("exp(x)", name="good"),
        make_case_toml(COPY, name="bad"),
        make_case_toml(COPY, name="known", extra=KNOWN),
    ]
    pytester.mkdir("anywhere").joinpath("user.toml").write_text("".join(cases))
    return pytester


def test_plugin_collects_one_test_per_variant(project):
    run = project.runpytest_subprocess("--collect-only", "-q")
    run.stdout.fnmatch_lines(["anywhere/user.toml::good[[]cpu-on-stock-1[]]", "84 tests *"])


@pytest.mark.long
def test_outcomes_under_xdist_with_junit_and_another_tvm(project):
    run = project.runpytest_subprocess(
        *ONE_VARIANT, "-n", "2", "--junitxml=out.xml", "--tvm", "0.26.0"
    )
    run.assert_outcomes(passed=1, failed=1, xfailed=1)
    report = ElementTree.parse(project.path / "out.xml")
    assert "copy_kernels: expected 0, found 1" in report.find(".//failure").text
    assert "--tvm 0.26.0" in report.find(".//failure").text
    assert report.find(".//skipped").get("message") == "It copies."


def test_timing_is_recorded_by_pytest_benchmark(project):
    run = project.runpytest_subprocess(*ONE_VARIANT, "--tvm-time", "--benchmark-json=out.json")
    run.assert_outcomes(passed=1, failed=1, xfailed=1)
    benchmarks = json.loads((project.path / "out.json").read_text())["benchmarks"]
    assert [entry["extra_info"]["metrics"]["kernels"] for entry in benchmarks] == [1, 2, 2]
    assert {entry["extra_info"]["tvm"]["version"] for entry in benchmarks} == {"0.27.0.post1"}
    for entry in benchmarks:
        assert len(set(entry["stats"]["data"])) >= 3
        assert entry["stats"]["min"] > 0


def test_invalid_case_file_is_a_collection_error(project):
    project.makefile(".toml", broken=make_case_toml("epx(x)"))
    run = project.runpytest_subprocess()
    assert run.ret == 2
    run.stdout.fnmatch_lines(["broken.toml:3: it: unknown operator 'epx'*"])


def test_plugin_ignores_project_without_cases(pytester):
    pytester.mkdir("cases").joinpath("data.toml").write_text("[a]\ninputs = [1]\ngraph = 'pie'\nno")
    pytester.makepyfile("import sys\ndef test_it():\n    assert 'tvmbench.case' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize("options", [[], ["-n", "1"]])
@pytest.mark.long
def test_session_exits_with_3_if_every_variant_is_skipped(project, options):
    project.makeconftest("import os\nos.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])")
    run = project.runpytest_subprocess("-k", "good and on-stock-8", *options)
    run.assert_outcomes(skipped=1)
    assert run.ret == 3
    run.stdout.fnmatch_lines(["tvmbench: every variant was skipped*"])


USER_MODULE = """
import tvm
from tvm import relax
from tvmbench import check_module

def test_relu():
    x, builder = relax.Var("x", relax.TensorType([3, 5], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.nn.relu(x)))
    for _ in range(2):
        check_module(builder.get(), lambda x: x.clip(0))
"""


@pytest.mark.long
def test_check_module_uses_tvm_option(project, tmp_path):
    test = project.makepyfile(USER_MODULE)
    run = project.runpytest_subprocess(
        test, "--tvm", create_patched_tvm(tmp_path, history.WRONG_VALUES)
    )
    run.assert_outcomes(failed=1)
    run.stdout.fnmatch_lines(["*values: * elements differ from NumPy"])
    run = project.runpytest_subprocess(test, "--tvm", "0.25.0")
    run.assert_outcomes(failed=1)
    run.stdout.fnmatch_lines(["*TVM 0.25.0 can't read this module*"])


@pytest.mark.long
def test_check_module_is_timed_on_request(project):
    test = project.makepyfile(USER_MODULE)
    project.runpytest_subprocess(test, "--tvm-time", "--benchmark-json=out.json")
    benchmarks = json.loads((project.path / "out.json").read_text())["benchmarks"]
    assert [entry["name"] for entry in benchmarks] == ["test_relu", "test_relu (module 2)"]
    assert all(len(set(entry["stats"]["data"])) >= 3 for entry in benchmarks)
