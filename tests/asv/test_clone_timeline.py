"""`asv run NEW`, `asv continuous` and `tvmbench init` on a clone of TVM."""

import json

import pytest
from support import history, make_case_toml, run_tvmbench
from support.asv_project import (
    ONE_VARIANT,
    make_clone_project,
    read_stored_values,
    run_asv,
)

from tvmbench.asv.timeline import CloneRepository

pytestmark = pytest.mark.usefixtures("private_cache")
CASE = make_case_toml("exp(x)", extra=ONE_VARIANT)
KERNELS = "--bench", "it.track_kernels"
# The TIR interpreter does not implement the Bessel function, so this has no independent reference.
UNVERIFIABLE_MODULE = """
from tvm import te, tirx

def build():
    x = te.placeholder((4,), name="x")
    y = te.compute((4,), lambda i: tirx.call_pure_extern("float32", "j0f", x[i]))
    return te.create_prim_func([x, y])
"""
NEEDS_PACKAGE = """
import os
from tvm import relax
if not os.path.exists({marker!r}):
    def raise_error(*args):
        raise RuntimeError("Install it with `pip install apache-tvm-ffi-orcjit`")
    relax.VirtualMachine.__init__ = raise_error
"""


def test_new_starts_at_head_or_where_a_measured_release_branched(tmp_path, monkeypatch):
    commits = history.make_history(repo := tmp_path / "tvm", [history.UNCHANGED] * 5)
    release = history.run_git(repo, "commit-tree", "-p", commits[1], "-m", "Release", "HEAD^{tree}")
    clone = CloneRepository(str(repo), "unused")
    assert clone.get_new_branch_commits(["HEAD"], []) == commits[::-1]  # as for ALL
    monkeypatch.setattr(CloneRepository, "selects_new", True)
    assert clone.get_new_branch_commits(["HEAD"], []) == [commits[4]]
    assert clone.get_new_branch_commits(["HEAD"], [release, "0" * 40]) == commits[:1:-1]
    assert clone.get_new_branch_commits(["HEAD"], [release, commits[3]]) == [commits[4]]
    assert clone.get_new_branch_commits(["HEAD"], [commits[4]]) == []


def test_new_retries_commit_once_its_missing_package_is_installed(tmp_path):
    patches = [history.UNCHANGED, NEEDS_PACKAGE.format(marker=str(tmp_path / "installed"))]
    commits, configuration = make_clone_project(tmp_path, patches, CASE)
    output = run_asv(tmp_path, "run", "NEW", *KERNELS, *configuration, expected_status=2)
    assert "a package or a library is missing" in output
    (tmp_path / "installed").touch()
    run_asv(tmp_path, "run", "NEW", *KERNELS, *configuration)
    (file,) = tmp_path.glob(".asv/results-clone/*/*-tvmbench-*.json")
    assert file.name.startswith(commits[1][:8])
    assert read_stored_values(file, "mine.it.track_kernels")["cpu on stock 1"] == 1
    assert not list(tmp_path.glob(".asv/results-clone/*/unusable/*"))


@pytest.mark.long
def test_continuous_prints_table_although_one_case_fails(tmp_path):
    cases = make_case_toml("exp(nn.relu(x))", extra=ONE_VARIANT)
    cases += f"[broken]\ninputs.x = 'float32[3]'\nmodule = 'broken.py:build'\n{ONE_VARIANT}"
    _, configuration = make_clone_project(tmp_path, [history.UNCHANGED, history.UNFUSED], cases)
    (tmp_path / "cases/broken.py").write_text("def build():\n    raise ValueError('injected')")
    benchmarks = "--bench", "track_kernels"
    output = run_asv(
        tmp_path, "continuous", "HEAD~", "HEAD", *benchmarks, *configuration, expected_status=2
    )
    (row,) = (line for line in output.splitlines() if line.startswith("| +"))
    assert "mine.it.track_kernels" in row
    assert "injected" in output


@pytest.mark.long
def test_init_configures_asv_for_a_clone(tmp_path):
    history.make_history(repo := tmp_path / "tvm", [history.UNCHANGED])
    assert run_tvmbench("init", tmp_path / "bench", "--repo", repo).returncode == 2
    (repo / "python/tvm").mkdir(parents=True)
    (repo / "python/tvm/__init__.py").touch()
    process = run_tvmbench("init", tmp_path / "bench", "--repo", repo, "--build", history.BUILD)
    assert "asv run NEW" in process.stdout, process.stderr
    run_asv(tmp_path / "bench", "run", "NEW", "--bench", "resnet18_head.track_kernels")
    assert len(list(tmp_path.glob("bench/.asv/tvm-results/*/*-tvmbench-*.json"))) == 1

    assert "set tvmbench.build" in run_tvmbench("init", repo).stdout
    configuration = json.loads((repo / "asv.conf.json").read_text())
    assert (configuration["dvcs"], configuration["repo"]) == ("tvm-clone", ".")


@pytest.mark.long
def test_continuous_does_not_pass_when_head_lacks_a_capability(tmp_path):
    patches = [history.UNCHANGED, "import tvm\ntvm.tirx.BufferStore.__name__ = 'Renamed'"]
    _, configuration = make_clone_project(tmp_path, patches, CASE)
    command = "continuous", "HEAD~", "HEAD", *configuration, "--bench"
    assert "no loop metrics" in run_asv(tmp_path, *command, "track_bytes_read", expected_status=2)
    assert "No benchmarks selected" in run_asv(
        tmp_path, *command, "no_such_name", expected_status=1
    )


def test_continuous_does_not_pass_on_unverified_values(tmp_path):
    case = f"[it]\ninputs.x = 'float32[4]'\nmodule = 'network.py:build'\n{ONE_VARIANT}"
    _, configuration = make_clone_project(tmp_path, [history.UNCHANGED] * 2, case)
    (tmp_path / "cases/network.py").write_text(UNVERIFIABLE_MODULE)
    command = "continuous", "HEAD~", "HEAD", *KERNELS, *configuration
    output = run_asv(tmp_path, *command, expected_status=2)
    assert "mine.it: kernels 1" in output
    assert "values unverified" in output
    assert "Some benchmarks failed or are unverified" in output
