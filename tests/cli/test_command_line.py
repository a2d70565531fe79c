import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import make_case_toml, run_tvmbench, start_interruptible

from tvmbench.machine.description import count_cores


def test_run_times_identical_programs_once_and_saves_all_rows(case_file, tmp_path):
    path = case_file(make_case_toml("nn.softmax(x)", "64, 512"))
    process = run_tvmbench("run", path, "--json", "out.json", cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["format"] == 1
    assert document["tvm"]["version"] == "0.27.0.post1"
    assert "site-packages" not in json.dumps(document)
    assert document["machine"]["cores"] == count_cores()
    rows = {(r["fusion"], r["schedule"], r["threads"]): r for r in document["results"]}
    assert len(rows) == 28
    for (*_, threads), row in rows.items():
        assert row["status"] == ("pass" if threads <= count_cores() else "skip")
        assert (
            (row.get("seconds", 0) > 0)
            == bool(row["compile_seconds"])
            == (threads <= count_cores())
        )
    first, repeat = rows["on", "stock", 1], rows["plain", "stock", 1]
    assert repeat["same_as"] == {"target": "cpu", "fusion": "on", "schedule": "stock", "threads": 1}
    assert (repeat["samples"], repeat["metrics"]) == (first["samples"], first["metrics"])
    assert rows["on", "tuned", 2]["same_as"] is None
    assert len(list(tmp_path.glob("reports/*.html"))) == 1


@pytest.mark.parametrize("options", [[], ["-k", "*"]])
@pytest.mark.long
def test_run_excludes_extended_cases_by_default(options, tmp_path):
    variant = "--fusion", "plain", "--threads", "8"
    process = run_tvmbench("run", *options, *variant, "--json", "out.json", cwd=tmp_path)
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert "pool_reshape/resnet18_head" in cases
    assert ("layout/bottleneck" in cases) == ("extended" not in process.stderr) == bool(options)


def test_pytorch_is_importable_but_not_preloaded(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import importlib.util, sys\n"
        "assert 'torch' not in sys.modules and importlib.util.find_spec('torch')\n"
        "def same(mod): return mod\n"
    )
    process = run_tvmbench("check", "-k", "masked", "--pipeline", "mine:same", cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.long
def test_failure_shows_evidence_and_working_command(case_file):
    path = case_file(
        make_case_toml("reshape(nn.adaptive_avg_pool2d(x, 1), [1, 512])", "1, 512, 7, 7")
    )
    process = run_tvmbench("check", path, "--fusion", "on", "--schedule", "stock")
    assert process.returncode == 1
    assert "FAIL mine/it  cpu, fusion on, stock, 1 thread\n" in process.stdout
    assert "copy_kernels: expected 0, found 1" in process.stdout
    assert "(1,512,1,1) -> (1,512)" in process.stdout
    assert "copies 2 KiB unchanged" in process.stdout
    command = shlex.split(process.stdout.split("see the code: tvmbench ")[1].splitlines()[0])
    assert "def reshape(" in run_tvmbench(*command).stdout


@pytest.mark.long
def test_show_prints_every_stage():
    process = run_tvmbench("show", "-k", "winograd/odd[nhwc]", "--schedule", "tuned", "--all")
    stages = dict(part.split("\n", 1) for part in process.stdout.split(" 1 thread: ")[1:])
    assert len(stages) == 10
    assert "R.nn.conv2d" in stages["relax"]
    assert "winograd_product" in stages["rewritten"]
    assert "T.vectorized" not in stages["fused"]
    assert "T.vectorized" in stages["scheduled"]
    assert "define " in stages["llvm"]
    assert ".text" in stages["asm"]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("passes = ['FoldConstnt()']", "did you mean 'FoldConstant'?"),
        ("passes = ['FoldConstant(3)']", "FoldConstant: "),
        ("config = { 'relax.FuseOps.maxdepth' = 3 }", "did you mean 'relax.FuseOps.max_depth'?"),
        ("expect = [{ kernel = 1 }]", "did you mean 'kernels'?"),
    ],
)
@pytest.mark.long
def test_invalid_case_exits_2_before_compilation(case_file, extra, cause):
    path = case_file(make_case_toml("exp(x)", name="good") + make_case_toml("exp(x)", extra=extra))
    process = run_tvmbench("check", path)
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr.startswith(f"{path}:8: it: ")
    assert cause in process.stderr


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("-k nothing_has_this", 2),
        ("--threads 3", 2),
        ("--fusion plain --schedule tuned", 2),
        ("-k masked --json /", 2),
        ("-k masked --target cuda --threads 2", 2),
        ("-k masked --rpc nowhere", 2),
    ],
)
@pytest.mark.long
def test_check_rejects_invalid_options(arguments, status):
    assert run_tvmbench("check", *arguments.split()).returncode == status


def test_list_does_not_import_tvm():
    command = [sys.executable, "-X", "importtime", "-m", "tvmbench", "list"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "pool_reshape/resnet18_head" in process.stdout
    assert "tvm" not in {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.long
def test_workers_exit_when_command_is_killed(case_file, faulty_tvm, tmp_path, signal_number):
    path = case_file(make_case_toml("nn.relu(x)", extra="passes = [\"Plant('compiler_hangs')\"]"))
    marker = f"TMPDIR={tmp_path}"

    def count_processes():
        listing = subprocess.run(["ps", "axeww"], capture_output=True, text=True, check=True)
        return listing.stdout.count(marker)

    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    command = ["env", marker, sys.executable, "-m", "tvmbench", "check", path, "--tvm", faulty_tvm]
    with start_interruptible(command) as harness:
        wait_until(lambda: count_processes() >= 5)
        harness.send_signal(signal_number)
        assert harness.wait(60) != 0
    wait_until(lambda: count_processes() == 0)
    assert not list(Path(tmp_path).glob("tvmbench-*"))


def test_check_summarizes_many_cases_unless_details_is_set(run_cli, case_file):
    path = case_file("".join(make_case_toml("exp(x)", name=f"case{n}") for n in range(6)))
    options = "check", path, "--fusion", "plain", "--threads", "1"
    summary, details = (run_cli(*options, *extra).stdout for extra in ((), ["--details"]))
    assert summary.count("\n") < 10
    assert ("family" in summary, "rewrites" in summary) == (True, False)
    assert summary.endswith("6 variants of 6 cases: 6 passed\n")
    assert details.count("rewrites") == 6
