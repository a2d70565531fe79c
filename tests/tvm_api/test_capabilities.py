"""A missing capability is unverified, with its cause: never a failure, a pass or a step."""

import json
import re
from dataclasses import replace

import pytest
from support import ROOT, create_patched_tvm, make_case_toml, run_tvmbench
from support.tvm_names import list_capability_names, make_hiding_tvm

from tvmbench.analysis.changes import compare_results
from tvmbench.asv.tracking import _QUANTITIES
from tvmbench.authoring.fuzz.driver import FuzzOutcome, _classify_results
from tvmbench.case.load import load_cases, load_file
from tvmbench.case.select import select_cases
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.model.capabilities import Capability
from tvmbench.model.result import Result, Status
from tvmbench.model.variant import select_variants

ONE_VARIANT = "--fusion", "on", "--schedule", "stock", "--threads", "1"
(STOCK,) = select_variants(fusion=["on"], schedule=["stock"], threads=[1])
RESULT = Result("it", STOCK, Status.PASS)
NO_JIT = """
from tvm import relax
def raise_error(*args):
    raise RuntimeError("LLVMModule execution requires apache-tvm-ffi-orcjit")
relax.VirtualMachine.__init__ = raise_error
"""


@pytest.fixture(scope="module")
def core_only_tvm(tmp_path_factory):
    return make_hiding_tvm(tmp_path_factory.mktemp("core_only"), list_capability_names())[0]


@pytest.fixture(scope="module")
def core_only_worker(core_only_tvm):
    with Worker(find_environment(str(core_only_tvm))) as worker:
        yield worker


def check_stock(worker, file):
    with CaseRun(worker, load_file(file)[0]) as run:
        return run.check(STOCK)


def test_run_without_capabilities_has_values_and_times(core_only_tvm, case_file, tmp_path):
    file = case_file(make_case_toml("exp(x)", extra="expect = [{ bytes_read = 60 }]"))
    outputs = "--json", tmp_path / "run.json", "--html", tmp_path / "run.html"
    process = run_tvmbench("run", file, "--tvm", core_only_tvm, "--threads", 1, *outputs)
    assert process.returncode == 3, process.stdout + process.stderr
    assert "bounds, bytes_read unverified (no index analysis: " in process.stdout
    rows = {
        (row["fusion"], row["schedule"]): row
        for row in json.loads(outputs[1].read_text())["results"]
    }
    assert {row["status"] for row in rows.values()} == {"unverified"}
    stock = rows["on", "stock"]
    assert stock["checked"] == ["compile", "run", "values", "copy_kernels"]
    assert set(stock["metrics"]) == {
        "kernels",
        "copy_kernels",
        "code_size",
        "code_hash",
        "rewrites",
    }
    assert stock["seconds"] > 0
    assert list(rows["on", "tuned"]["missing_capabilities"]) == ["tuned"]
    assert "no index analysis" in outputs[3].read_text()


def test_wrong_values_without_capabilities_exit_with_1(core_only_tvm, case_file):
    file = case_file(make_case_toml("negative(x)"))
    process = run_tvmbench("check", file, "--tvm", core_only_tvm, *ONE_VARIANT)
    assert (process.returncode, "values: " in process.stdout) == (1, True), process.stdout


@pytest.mark.parametrize(("graph", "status"), [("exp(x)", 3), ("negative(x)", 1)])
def test_compare_reports_missing_capability_as_neither_pass_nor_regression(
    core_only_tvm, case_file, graph, status
):
    file = case_file(make_case_toml(graph))
    process = run_tvmbench(
        "compare", "0.27.0.post1", core_only_tvm, file, "--no-time", *ONE_VARIANT
    )
    assert process.returncode == status, process.stdout + process.stderr
    assert "new: no index analysis: " in process.stdout
    assert ("REGRESSION" in process.stdout) == (status == 1)


POSITIVE = "{ type = 'float32[1, 1]', range = [1, 2] }"


@pytest.mark.parametrize(
    ("graph", "tensor", "roles"),
    [
        ("reshape(nn.softmax(x), [15])", "'float32[3, 5]'", ["compute", "copy"]),
        ("reshape(x, [15])", "'bool[3, 5]'", ["handover"]),
        ("reshape(nn.softmax(x), [15])", "'float16[3, 5]'", ["compute", "copy"]),
        ("permute_dims(x)", "{ type = 'float32[3, 3]', range = [2, 2] }", ["compute"]),
        ("nn.relu(x)", POSITIVE, ["compute"]),
        ("clip(x, -1e6, 1e6)", POSITIVE, ["compute"]),
    ],
)
def test_copy_kernels_are_detected_from_runtime_arguments(
    core_only_worker, case_file, graph, tensor, roles
):
    result = check_stock(
        core_only_worker, case_file(f"[it]\ninputs.x = {tensor}\ngraph = '{graph}'")
    )
    assert [kernel.role for kernel in result.launches] == roles
    assert result.failed == (("copy_kernels",) if "copy" in roles else ())


def test_history_gets_no_step_from_missing_capability(core_only_worker, worker, case_file):
    """The known failure of `temp_bytes` is not observed, and must not be reported as fixed."""
    rows = "expect = [{ temp_bytes = 0 }]\nknown = [{ fails = ['temp_bytes'] }]"
    file = case_file(make_case_toml("nn.softmax(x)", extra=rows))
    complete, partial = (check_stock(side, file) for side in (worker, core_only_worker))
    assert (complete.status, partial.stale) == (Status.KNOWN, ())
    values = {name: (read(complete), read(partial)) for name, (_, read) in _QUANTITIES.items()}
    del values["compile_time"]
    assert values["failed_checks"] == (1, None)
    assert values["kernels"] == (1, 1)
    assert all(after in (None, before) for before, after in values.values())


def test_self_test_catches_misread_ir(tmp_path):
    """The class of a store is renamed, and no name is missing."""
    tvm = create_patched_tvm(tmp_path, "import tvm\ntvm.tirx.BufferStore.__name__ = 'Evaluate'")
    with Worker(find_environment(str(tvm))) as worker:
        assert "on a known program" in worker.get_missing_cause(Capability.LOOP_METRICS)


@pytest.mark.long
def test_doctor_lists_every_capability_on_the_installed_tvm():
    process = run_tvmbench("doctor")
    assert process.returncode == 0, process.stderr
    assert re.findall(r"^(.+?) +ok ", process.stdout, re.M) == ["core", *Capability]


@pytest.mark.long
def test_doctor_prints_causes_of_missing_capabilities(core_only_tvm):
    process = run_tvmbench("doctor", "--tvm", core_only_tvm)
    assert process.returncode == 0, process.stderr
    assert re.search(r"^core +ok ", process.stdout, re.M)
    for name in ("index analysis", "loop metrics", "IR diffs", "tuned", "tensor cores"):
        assert re.search(rf"^{name} +missing .*\n  cause: \S", process.stdout, re.M), name


def test_tvm_without_its_jit_is_unusable(tmp_path, case_file):
    file, tvm = case_file(make_case_toml("exp(x)")), create_patched_tvm(tmp_path / "tvm", NO_JIT)
    process = run_tvmbench("compare", "0.27.0.post1", tvm, file, *ONE_VARIANT)
    assert process.returncode == 3
    assert "a package or a library is missing" in process.stderr
    assert "apache-tvm-ffi-orcjit" in process.stderr


def test_retired_feature_is_skipped_with_its_reason(tmp_path):
    tvm, _ = make_hiding_tvm(tmp_path, ["AttrStmt"])
    options = "--fusion", "on", "--threads", 1, "--tvm", tvm
    process = run_tvmbench(
        "check", "-k", "tensorize/extern[c=128 or softmax/softmax[classifier", *options
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "skipped 1 variant: this TVM has retired pragma_import_llvm" in process.stdout


def test_known_out_of_bounds_access_is_no_regression_without_index_analysis(
    core_only_worker, worker
):
    (case,) = select_cases(load_cases([ROOT / "cases/defects/empty.toml"]), ["empty/empty_cumsum"])
    results = []
    for side in (worker, core_only_worker):
        with CaseRun(side, case) as run:
            results.append(run.check(STOCK))
    assert all(finding.known for result in results for finding in result.findings), results
    assert (
        compare_results(*results).newly_failed == compare_results(*results[::-1]).newly_failed == ()
    )


def test_fuzz_does_not_pass_unverified_graphs():
    assert (
        _classify_results(None, [replace(RESULT, status=Status.UNVERIFIED)], None)[0]
        is FuzzOutcome.ERROR
    )


def test_compare_is_inconclusive_when_variant_is_retired():
    retired = replace(RESULT, status=Status.SKIP, is_retired=True)
    assert compare_results(RESULT, retired).error
    assert not compare_results(retired, retired).error
