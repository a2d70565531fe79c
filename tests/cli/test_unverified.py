"""Tests that an unverified check fails every interface, unless an option waives it."""

import json
import os
import subprocess
import sys

import pytest
from support import create_patched_tvm, make_case_toml, run_tvmbench

ONE_VARIANT = "--fusion", "on", "--schedule", "stock", "--threads", "1"
FOREIGN_TARGET = '{"mtriple": "riscv64-linux-gnu"}'
SIGMOID = make_case_toml("sigmoid(x)", "96")
PLANTED_SIGMOID = """
import tvm
from tvm import te, tirx

def compute(x):
    return te.compute(x.shape, lambda i: tirx.if_then_else(i < {count}, 9.0, te.sigmoid(x[i])))

legalize = lambda builder, call: builder.call_te(compute, *call.args)
tvm.ir.register_op_attr("relax.sigmoid", "FLegalize", legalize, level=99)
"""


@pytest.mark.parametrize(("options", "status"), [((), 3), (("--compile-only",), 0)])
def test_check_of_foreign_target_needs_compile_only(run_cli, case_file, tmp_path, options, status):
    options = *options, "--target-config", FOREIGN_TARGET, "--json", tmp_path / "run.json"
    process = run_cli("check", case_file(SIGMOID), *ONE_VARIANT, *options)
    assert process.returncode == status, process.stdout + process.stderr
    (row,) = json.loads((tmp_path / "run.json").read_text())["results"]
    assert (row["outcomes"]["bounds"], row["outcomes"]["values"]) == ("passed", "unverified")


@pytest.mark.parametrize(("options", "status"), [((), 3), (("--tvm-compile-only",), 0)])
def test_pytest_on_foreign_target_needs_compile_only(case_file, tmp_path, options, status):
    arguments = case_file(SIGMOID), "-k", "on-stock-1", "--tvm-target-config", FOREIGN_TARGET
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments, *options]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == status, process.stdout
    assert "can't run code for riscv64" in process.stdout or options


def test_cuda_without_tools_leaves_values_and_registers_unverified(case_file, tmp_path):
    path = case_file(f"{SIGMOID}expect = [{{ registers = '<=1' }}]")
    no_cuda = {"CUDA_HOME": "", "CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": str(tmp_path)}
    options = "--target", "cuda", *ONE_VARIANT[:4], "--json", tmp_path / "run.json"
    process = run_tvmbench(
        "check", path, *options, env=os.environ | no_cuda | {"PATH": str(tmp_path)}
    )
    assert process.returncode == 3, process.stdout + process.stderr
    (row,) = json.loads((tmp_path / "run.json").read_text())["results"]
    assert row["unverified"] == ["values", "registers"]


def test_cuda_metric_on_cpu_is_rejected(run_cli, case_file):
    process = run_cli("check", case_file(f"{SIGMOID}expect = [{{ registers = '<=1' }}]"))
    assert process.returncode == 2
    assert "mine.toml:5: it: registers exists only on CUDA" in process.stderr


def test_known_row_without_symptom_does_not_hide_more_mismatches(run_cli, case_file, tmp_path):
    path = case_file(f"{SIGMOID}known = [{{ fails = 'values' }}]")
    one_wrong, all_wrong = (
        create_patched_tvm(tmp_path / str(n), PLANTED_SIGMOID.format(count=n)) for n in (1, 96)
    )
    process = run_cli("check", path, *ONE_VARIANT, "--tvm", all_wrong)
    assert "KNOWN mine/it  values: 96 of 96 wrong" in process.stdout
    process = run_cli("compare", one_wrong, all_wrong, path, *ONE_VARIANT, "--no-time")
    assert process.returncode == 1
    assert "the base had values: 1 of 96 wrong" in process.stdout


def test_default_selection_reports_excluded_networks():
    process = run_tvmbench(
        "check", "--threads", "8", "--schedule", "dlight", preexec_fn=use_one_core
    )
    assert "Not selected: the whole networks" in process.stdout


def use_one_core():
    """Restrict the process to one core, so that multi-threaded variants are skipped."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
