"""`--tvm` in each of its forms. Releases are downloaded once, into the default cache."""

import json
import os
import subprocess
import sys

import pytest
from support import create_patched_tvm, make_case_toml, run_tvmbench
from uv import find_uv_bin

from tvmbench.environments.installer import install
from tvmbench.environments.installs import _install_tvm, find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.releases import RELEASES


@pytest.mark.parametrize("version", [release.version for release in RELEASES[:-1]])
@pytest.mark.long
def test_older_release_has_expected_statuses(version, tmp_path):
    result_file = tmp_path / "out.json"
    cases = "small and not extended or resnet18_head"
    process = run_tvmbench("check", "-k", cases, "--tvm", version, "--json", result_file)
    assert process.returncode == 0, process.stdout + process.stderr
    document = json.loads(result_file.read_text())
    assert (document["tvm"]["version"], document["tvm"]["published"]) == (version, True)
    head = {
        (row["schedule"], row["status"], row["metrics"]["copy_kernels"])
        for row in document["results"]
        if row["case"].endswith("head") and row["threads"] == 1
    }
    assert head == {("stock", "known", 1), ("dlight", "known", 1), ("tuned", "pass", 0)}


@pytest.mark.parametrize("version", [release.version for release in RELEASES])
@pytest.mark.long
def test_symbolic_sizes_and_conditional_indices_on_every_release(version, case_file):
    extra = "params = [{ n = 4 }]\ndynamic = 'n'\nexpect = [{ kernels = 2, bytes_written = 160 }]"
    path = case_file(make_case_toml("nn.softmax(exp(reshape(x, [n, 5])))", "n, 5, 1", extra))
    padding = case_file(make_case_toml("nn.pad(x, [1, 0, 0, 1], 'replicate')"), "padding.toml")
    process = run_tvmbench("check", path, padding, "--tvm", version, "--fusion", "on")
    assert process.returncode == 0, process.stdout + process.stderr


def test_interpreter_ignores_tvm_on_pythonpath_and_in_working_directory(monkeypatch, faulty_tvm):
    python = find_environment("0.25.0").python
    monkeypatch.setenv("PYTHONPATH", str(faulty_tvm / "python"))
    monkeypatch.chdir(faulty_tvm / "python")
    with Worker(find_environment(python)) as worker:
        assert worker.installation.version == "0.25.0"


@pytest.mark.long
def test_wheel_is_installed_and_marked_unpublished(tmp_path, monkeypatch):
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", tmp_path]
    subprocess.run([*download, "apache-tvm==0.26.0"], check=True)
    monkeypatch.setenv("TVMBENCH_CACHE", str(tmp_path / "cache"))
    with Worker(find_environment(str(next(tmp_path.glob("*.whl"))))) as worker:
        assert (worker.installation.version, worker.installation.published) == ("0.26.0", False)


@pytest.mark.usefixtures("private_cache")
@pytest.mark.long
def test_unknown_version_gets_oldest_ffi_and_usable_ml_dtypes():
    python = _install_tvm("next", ["apache-tvm==0.27.0.post1"], "0.99", None, print).python
    subprocess.run([python, "-c", "import tvm; from ml_dtypes import float4_e2m1fn"], check=True)


def test_environment_is_recreated_only_when_requirements_change(tmp_path):
    messages = []
    for version in ("0.9.0", "0.9.0", "0.10.0"):
        python = install(tmp_path / "it", [f"tabulate=={version}"], version, messages.append)
    assert [message.split()[1] for message in messages] == ["0.9.0", "0.10.0"]
    code = "import tabulate; print(tabulate.__version__)"
    assert subprocess.check_output([python, "-c", code], text=True) == "0.10.0\n"


def test_edited_source_tree_has_different_build_hash(worker, faulty_tvm, tmp_path):
    assert worker.installation.path == str(faulty_tvm / "python/tvm")
    assert not worker.installation.published
    with Worker(find_environment(str(create_patched_tvm(tmp_path, "# edited")))) as edited_worker:
        assert edited_worker.build_hash != worker.build_hash


@pytest.mark.parametrize(
    ("version", "diagnosis"),
    [("0.25.0", "0.25.0 with 0.1.12"), ("0.27.0.post1", "Install apache-tvm-ffi==0.1.14.post1")],
)
@pytest.mark.long
def test_incompatible_ffi_is_diagnosed_before_any_case_runs(tmp_path, version, diagnosis):
    uv, python = find_uv_bin(), tmp_path / "bin/python"
    subprocess.run([uv, "venv", "-q", "-p", sys.executable, tmp_path], check=True)
    requirements = [f"apache-tvm=={version}", "apache-tvm-ffi==0.1.16"]
    subprocess.run([uv, "pip", "install", "-q", "-p", python, *requirements], check=True)
    process = run_tvmbench("check", "-k", "masked", "--tvm", python)
    assert (process.returncode, process.stdout) == (3, "")
    assert diagnosis in process.stderr


@pytest.mark.parametrize(
    ("spec", "cause"), [("0.24.99", "is not published"), ("nowhere", "is not a TVM release number")]
)
def test_nonexistent_tvm_is_a_usage_error(spec, cause, tmp_path):
    process = run_tvmbench(
        "check", "--tvm", spec, env={**os.environ, "TVMBENCH_CACHE": str(tmp_path)}
    )
    assert process.returncode == 2
    assert cause in process.stderr


def test_removed_api_is_not_reported_as_tvm_defect(tmp_path):
    tvm = create_patched_tvm(tmp_path, "import tvm.relax\ndel tvm.relax.op.nn.softmax")
    process = run_tvmbench("check", "-k", "masked", "--tvm", tvm)
    assert process.returncode == 3
    assert "not a verdict on TVM" in process.stdout
