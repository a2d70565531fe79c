"""Behaviour under signals, concurrent runs, a full disk and exhausted memory."""

import json
import os
import resource
import signal
import subprocess
import sys

import pytest
from support import make_case_toml, run_tvmbench, start_interruptible

from tvmbench.environments.installs import find_environment
from tvmbench.model.result import Status

VARIANT = "--fusion", "on", "--schedule", "stock", "--threads", "1"
BLOCKING_PASS = "passes = [\"Plant('waits_for_a_file')\"]"
THREE_CASES = (
    make_case_toml("exp(x)", name="first")
    + make_case_toml("abs(x)", name="edited")
    + make_case_toml("nn.relu(x)", name="last", extra=BLOCKING_PASS)
)


@pytest.fixture
def blocked_check(case_file, faulty_tvm, tmp_path, monkeypatch, private_cache):
    """A `check` process that blocks while `block_file` exists, that file, and the arguments."""
    (block_file := tmp_path / "block").touch()
    monkeypatch.setenv("HOLD_UP", str(block_file))
    arguments = (
        "check",
        case_file(THREE_CASES),
        *VARIANT,
        "--tvm",
        faulty_tvm,
        "--json",
        tmp_path / "r.json",
    )
    command = [sys.executable, "-m", "tvmbench", *arguments]
    with start_interruptible(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "mine/edited" in line)
        yield process, block_file, arguments
        process.kill()


def read_statuses(file):
    return {row["case"]: row["status"] for row in json.loads(file.read_text())["results"]}


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.long
def test_interrupted_check_resumes_and_keeps_previous_output(
    blocked_check, case_file, signal_number, status
):
    process, block_file, arguments = blocked_check
    (saved := arguments[-1]).write_text("previous results")
    process.send_signal(signal_number)
    assert process.wait(60) == status
    assert saved.read_text() == "previous results"

    block_file.unlink()
    case_file(THREE_CASES.replace("abs(x)'''", "abs(x)'''\nexpect = [{ kernels = 9 }]"))
    (journal,) = block_file.parent.glob("cache/unfinished/*.jsonl")
    journal.write_bytes(journal.read_bytes() + b'\n["truncated')
    completed = run_tvmbench(*arguments)
    assert "resuming after 1 of 3 cases" in completed.stderr
    assert read_statuses(saved) == {
        "mine/first": "pass",
        "mine/edited": "fail",
        "mine/last": "pass",
    }
    assert not journal.exists()


@pytest.mark.long
def test_journal_is_ignored_after_tvm_changes(blocked_check, faulty_tvm):
    process, block_file, arguments = blocked_check
    process.kill()
    process.wait()
    block_file.unlink()
    os.utime(faulty_tvm / "python/tvm/_patch.py")
    completed = run_tvmbench(*arguments)
    assert (completed.returncode, completed.stderr) == (0, "")


@pytest.mark.long
def test_identical_concurrent_checks_both_pass(blocked_check):
    process, block_file, arguments = blocked_check
    completed = run_tvmbench(*arguments, env=os.environ | {"HOLD_UP": "nothing"})
    assert (completed.returncode, completed.stderr) == (0, "")
    block_file.unlink()
    assert process.wait(60) == 0
    assert list(read_statuses(arguments[-1]).values()) == ["pass"] * 3


@pytest.mark.usefixtures("private_cache")
@pytest.mark.long
def test_full_disk_preserves_previous_report_and_journal(case_file, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    (report := tmp_path / "r.html").write_text("previous report")
    arguments = "check", case_file(make_case_toml("exp(x)")), *VARIANT, "--html", report
    completed = run_tvmbench(*arguments, preexec_fn=limit_file_size)
    assert (completed.returncode, "Traceback" in completed.stderr) == (3, False)
    assert report.read_text() == "previous report"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["cache", "mine.toml", "r.html"]
    completed = run_tvmbench(*arguments)
    assert (completed.returncode, "resuming after 1 of 1" in completed.stderr) == (0, True)

    large = case_file(make_case_toml("exp(x)", "300, 300"))
    completed = run_tvmbench("check", large, *VARIANT, preexec_fn=limit_file_size)
    assert (completed.returncode, "not a verdict on TVM" in completed.stdout) == (3, True)


@pytest.mark.parametrize("fault", ["compiler_is_killed", "compiler_runs_out_of_memory"])
def test_out_of_memory_in_compiler_is_harness_error(check, fault):
    (result,) = check(make_case_toml("nn.relu(x)", extra=f"passes = [\"Plant('{fault}')\"]"))
    assert (result.status, result.findings) == (Status.ERROR, ())
    assert "memory" in result.reason or "bad_alloc" in result.reason


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("graph", ["exp(x)", "add(x, x)"], ids=["data", "operator"])
def test_out_of_memory_in_harness_prints_one_line(case_file, graph):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))

    file = case_file(make_case_toml(graph, "500000000"))
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each thread takes address space
    process = run_tvmbench("check", file, *VARIANT, preexec_fn=limit_memory, env=variables)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 3
    assert line.startswith("out of memory: mine/it: ")


def test_petabyte_allocation_fails_compile_check(check):
    plant = "passes = [\"Plant('compiler_asks_for_a_petabyte')\"]"
    (result,) = check(make_case_toml("nn.relu(x)", extra=plant))
    assert (result.status, result.failed) == (Status.FAIL, ("compile",))


@pytest.mark.usefixtures("private_cache")
@pytest.mark.long
def test_incomplete_environment_is_reinstalled(tmp_path):
    python = tmp_path / f"cache/0.26.0-ffi0.1.14.post1-{sys.implementation.cache_tag}/bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to("/bin/false")
    (python.parents[1] / "pyvenv.cfg").touch()
    assert find_environment("0.26.0").python == str(python)
    assert list(python.parents[1].glob("lib/*/site-packages/apache_tvm-0.26.0.dist-info"))
