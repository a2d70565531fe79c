"""Simulated CPU quotas and topologies, and targets that the host can't run."""

import json
import shlex
import subprocess
import sys

import pytest
from support import make_case_toml, run_tvmbench

from tvmbench.machine.description import count_cores
from tvmbench.machine.processors import count_usable_processors, order_by_physical_core

TUNED = "--fusion", "on", "--schedule", "tuned"
requires_two_cores = pytest.mark.skipif(count_cores() < 2, reason="needs two cores")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@requires_two_cores
@pytest.mark.parametrize(
    ("membership", "files", "is_limited"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, True),
        ("0::/", {"cpu.max": "20000 100000"}, True),
        ("0::/", {"cpu.max": "max 100000"}, False),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}, True),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": 1000, "cpu/cpu.cfs_period_us": 1000}, True),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, False),
    ],
)
def test_cgroup_quota_limits_processor_count(tmp_path, membership, files, is_limited):
    write_files(write_files(tmp_path, {"proc/self/cgroup": membership}) / "sys/fs/cgroup", files)
    assert (count_usable_processors(tmp_path) == 1) == is_limited


@pytest.mark.parametrize(
    ("siblings", "usable", "order"),
    [
        (["0-1", "0-1", "2-3", "2-3"], [0, 1, 2, 3], [0, 2, 1, 3]),
        (["0,2", "1,3", "0,2", "1,3"], [1, 3, 0], [1, 0, 3]),
    ],
)
def test_physical_cores_precede_smt_siblings(tmp_path, siblings, usable, order):
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list".format
    write_files(tmp_path, {name(number): text for number, text in enumerate(siblings)})
    assert order_by_physical_core(usable, tmp_path) == order


@requires_two_cores
def test_check_passes_with_unequal_core_frequencies(tmp_path, case_file):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    frequencies = {f"cpu{n}/cpufreq/cpuinfo_max_freq": 4_000_000 - n for n in range(512)}
    write_files(
        tmp_path / "cpu", frequencies | {"online": "0-1", "possible": "0-1", "present": "0-1"}
    )
    case = case_file(make_case_toml("nn.softmax(x)", "256, 512"))
    check = shlex.join(
        [sys.executable, "-m", "tvmbench", "check", str(case), *TUNED, "--threads=2"]
    )
    script = f"mount --bind {tmp_path}/cpu /sys/devices/system/cpu && {check}"
    completed = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True
    )
    assert (completed.returncode, completed.stdout.splitlines()[-1][-8:]) == (0, "1 passed"), (
        completed.stdout
    )


@pytest.mark.parametrize(
    "target",
    [
        {"mtriple": "arm64-apple-darwin", "mcpu": "apple-m1"},
        {"mtriple": "x86_64-apple-darwin", "mcpu": "haswell"},
        {"mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"},
        {"mcpu": "bdver2"},  # requires XOP, which no later processor supports
    ],
    ids=lambda target: target["mcpu"],
)
@pytest.mark.long
def test_foreign_target_is_compiled_and_analyzed(case_file, faulty_tvm, tmp_path, target):
    out_of_bounds = "passes = [\"Plant('reads_past_the_end')\"]"
    text = (
        make_case_toml("nn.softmax(x)", "256, 512", name="large")
        + make_case_toml("nn.softmax(x)", "256, 500", name="other")
        + make_case_toml("nn.relu(x)", extra=out_of_bounds, name="out_of_bounds")
    )
    options = "--target-config", json.dumps(target), "--json", tmp_path / "r.json", "--threads=1"
    completed = run_tvmbench("check", case_file(text), *TUNED, *options, "--tvm", faulty_tvm)
    assert completed.returncode == 1, completed.stdout + completed.stderr
    large, other, out_of_bounds = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (large["status"], large["checked"]) == (
        "unverified",
        ["compile", "bounds", "copy_kernels"],
    )
    assert large["unchecked"][0].startswith("run, values and time: this ")
    assert large["metrics"]["code_size"] > 100, "the parallel body counts too"
    assert large["metrics"]["code_hash"] != other["metrics"]["code_hash"]
    assert "reads element 15 of x" in out_of_bounds["findings"][0]["message"]
