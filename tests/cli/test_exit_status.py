"""Tests that an inconclusive command neither exits with 0 nor reports a TVM defect."""

import functools
import json
import subprocess
import sys

import pytest
from support import ROOT, create_patched_tvm, history, make_case_toml, run_tvmbench

from tvmbench.environments.installer import install
from tvmbench.releases import NUMPY
from tvmbench.storage.cache import get_cache_directory

pytestmark = pytest.mark.xdist_group("exit_status")
ONE_VARIANT = "--fusion", "on", "--schedule", "stock", "--threads", "1"
INSTALLED = "0.27.0.post1"
MATMUL = make_case_toml("matmul(x, w)", "256, 512", "weights.w = 'float32[512, 512]'")
NO_PARALLELISM = "import tvm.s_tir\ntvm.s_tir.Schedule.parallel = lambda self, loop: None\n"
VECTORIZE_RAISES = """
import tvm.s_tir
def raise_error(self, loop):
    raise tvm.s_tir.ScheduleError("can't vectorize")
tvm.s_tir.Schedule.vectorize = raise_error
"""


@pytest.fixture
def busy_machine():
    busy_loop = [sys.executable, "-c", "while True: pass"]
    load_processes = [subprocess.Popen(busy_loop) for _ in range(3)]
    yield
    for process in load_processes:
        process.kill()
        process.wait()


@pytest.mark.alone
@pytest.mark.usefixtures("busy_machine")
def test_lost_parallelism_does_not_pass_under_load(tmp_path, case_file):
    variant = "--fusion", "on", "--schedule", "tuned", "--threads", "2"
    new = create_patched_tvm(tmp_path, NO_PARALLELISM)
    process = run_tvmbench("compare", INSTALLED, new, case_file(MATMUL), *variant)
    assert process.returncode in (1, 3)
    assert "parallel_loops 1 -> 0" in process.stdout
    assert "time: slower" in process.stdout or "not shown to stay under the limit" in process.stdout


@pytest.fixture(scope="module")
def slow_tvm(tmp_path_factory):
    return create_patched_tvm(tmp_path_factory.mktemp("slow"), history.SLOW)


@pytest.fixture
def compare_changed_code(run_cli, faulty_tvm, slow_tvm, case_file):
    path = case_file(make_case_toml("nn.relu(x)"))
    return functools.partial(run_cli, "compare", faulty_tvm, slow_tvm, path, *ONE_VARIANT)


def test_changed_code_on_foreign_target_needs_compile_only(compare_changed_code):
    riscv = "--target-config", '{"mtriple": "riscv64-linux-gnu"}'
    process = compare_changed_code(*riscv)
    assert (process.returncode, "UNDECIDED mine/it" in process.stdout) == (3, True)
    assert compare_changed_code(*riscv, "--no-time").returncode == 3
    waived = compare_changed_code(*riscv, "--compile-only")
    assert (waived.returncode, "safe" in waived.stdout) == (0, False), waived.stdout
    assert "values were not checked; code changed in 1 case and was not timed" in waived.stdout


def test_headline_says_that_changed_code_was_not_timed(compare_changed_code):
    process = compare_changed_code("--no-time")
    assert (process.returncode, "safe" in process.stdout) == (0, False)
    assert "No regression, but code changed in 1 case and was not timed" in process.stdout


@pytest.fixture(scope="module")
def saved_run(run_cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    (directory / "mine.toml").write_text(
        make_case_toml("exp(x)") + make_case_toml("abs(x)", name="other")
    )
    assert (
        run_cli(
            "check", directory / "mine.toml", *ONE_VARIANT, "--json", directory / "a.json"
        ).returncode
        == 0
    )
    return directory / "a.json"


def write_edited_run(saved_run, directory, **changes):
    (directory / "b.json").write_text(json.dumps(json.loads(saved_run.read_text()) | changes))
    return directory / "b.json"


@pytest.mark.long
def test_compare_is_inconclusive_if_saved_run_lacks_case(run_cli, saved_run, tmp_path):
    fewer = write_edited_run(
        saved_run, tmp_path, results=json.loads(saved_run.read_text())["results"][:1]
    )
    process = run_cli("compare", saved_run, fewer)
    assert (process.returncode, "ERROR mine/other" in process.stdout) == (3, True)
    assert run_cli("compare", saved_run, fewer, "-k", "mine/it").returncode == 0
    assert run_cli("compare", fewer, saved_run).returncode == 0, "an added case is not an error"


@pytest.mark.parametrize("machine", [{}, None])
@pytest.mark.long
def test_compare_accepts_saved_run_without_machine(run_cli, saved_run, tmp_path, machine):
    no_machine = write_edited_run(saved_run, tmp_path, machine=machine)
    process = run_cli("compare", saved_run, no_machine, "--html", tmp_path / "r.html")
    assert (process.returncode, "does not say which machine" in process.stdout) == (0, True), (
        process.stderr
    )
    assert "an unknown machine" in (tmp_path / "r.html").read_text()


def test_compare_rejects_saved_run_without_tvm(run_cli, saved_run, tmp_path):
    process = run_cli("compare", saved_run, write_edited_run(saved_run, tmp_path, tvm={}))
    assert (process.returncode, "its TVM has no 'version'" in process.stderr) == (2, True)


def test_incompatible_ffi_is_diagnosed(case_file):
    others = NUMPY, "ml-dtypes==0.5.4", "typing-extensions"
    mismatched = ["--no-deps", f"apache-tvm=={INSTALLED}", "apache-tvm-ffi==0.1.13.post3", *others]
    python = install(get_cache_directory() / "test-mismatched-ffi", mismatched, "it", print)
    process = run_tvmbench(
        "compare", INSTALLED, python, case_file(make_case_toml("exp(x)")), *ONE_VARIANT
    )
    assert process.returncode == 3
    assert "does not work with apache-tvm-ffi 0.1.13.post3: compiling failed" in process.stderr
    assert "Install apache-tvm-ffi==0.1.14.post1" in process.stderr


@pytest.mark.long
def test_incompatible_numpy_is_diagnosed(case_file):
    packages = ["apache-tvm==0.26.0", "apache-tvm-ffi==0.1.14.post1", "numpy==2.6.0"]
    python = install(get_cache_directory() / "test-new-numpy", packages, "it", print)
    process = run_tvmbench(
        "compare", INSTALLED, python, case_file(make_case_toml("exp(x)")), *ONE_VARIANT
    )
    assert process.returncode == 3
    assert "TVM 0.26.0 does not work with NumPy 2.6.0" in process.stderr
    assert "Install 'numpy>=2.5,<2.6'" in process.stderr


@pytest.mark.usefixtures("private_cache")
@pytest.mark.long
def test_bisect_finds_schedule_primitive_that_raises(tmp_path, case_file):
    commits = history.make_history(
        tmp_path / "tvm", [history.UNCHANGED, VECTORIZE_RAISES, VECTORIZE_RAISES]
    )
    repository = "--repo", tmp_path / "tvm", "--build", history.BUILD
    variant = "--fusion", "on", "--schedule", "tuned", "--threads", "1"
    process = run_tvmbench(
        "bisect", commits[0], "HEAD", case_file(make_case_toml("exp(x)")), *repository, *variant
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "compile: ScheduleError: can't vectorize" in process.stdout
    assert process.stdout.endswith("Step 1\n")


def test_check_reports_rejected_schedule_step_as_error(check):
    text = make_case_toml("exp(x)", extra="passes = [\"Break('refuses_to_vectorize')\"]")
    (result,) = check(text, schedule="tuned")
    assert result.status == "error"
    assert result.reason.startswith("TVM refused a step of the schedule")


def test_update_skips_case_with_wrong_values(run_cli, case_file, faulty_tvm):
    path = case_file(
        make_case_toml("nn.relu(x)", extra="expect.kernels = 5\npasses = 'Plant(\"doubled\")'")
    )
    before = path.read_text()
    process = run_cli("check", path, *ONE_VARIANT, "--update", "--tvm", faulty_tvm)
    assert (process.returncode, path.read_text()) == (1, before)


def test_update_requires_explicit_case_files(run_cli):
    process = run_cli("check", "-k", "resnet18_head", "--update", cwd=ROOT)
    assert (process.returncode, "name the files" in process.stderr) == (2, True)
