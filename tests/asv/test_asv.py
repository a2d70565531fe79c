"""The benchmarks that cases generate, and ASV's commands on each kind of timeline."""

import inspect
import json
import math
import shutil

import pytest
from support import ROOT, history, make_case_toml
from support.asv_project import (
    ONE_VARIANT,
    make_clone_project,
    make_project,
    read_stored_values,
    run_asv,
    update_configuration,
)

from tvmbench.asv.tracking import benchmarks_for
from tvmbench.storage.rules_version import get_rules_version

CASE = make_case_toml(
    "flatten(nn.softmax(x))",
    "n, 512",
    "params = [{ n = 64 }]\nknown = [{ fails = 'copy_kernels', schedule = ['stock', 'dlight'] }]",
)


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path, CASE)


def test_run_and_publish_on_the_release_timeline(project):
    case_file = project / "cases/mine.toml"
    case_file.write_text(CASE + "only = { fusion = ['on', 'plain'], threads = 1 }")
    benchmarks = "--bench", "kernels|track_time|track_compile_time"
    run_asv(project, "run", "v0.27.0.post1^!", *benchmarks, "--record-samples")
    (file,) = project.glob(".asv/results/*/*-tvmbench-*.json")
    assert read_stored_values(file, "mine.it_n64.track_copy_kernels")["cpu on stock 1"] == 1
    assert read_stored_values(file, "mine.it_n64.track_tuned_copy_kernels")["cpu on tuned 1"] == 0
    assert read_stored_values(file, "mine.it_n64.track_compile_time")["cpu on dlight 1"] > 0
    assert (
        len(read_stored_values(file, "mine.it_n64.track_time", "samples")["cpu on stock 1"]) >= 10
    )
    assert math.isnan(read_stored_values(file, "mine.it_n64.track_time")["cpu plain dlight 1"])

    case_file.write_text(CASE + ONE_VARIANT)
    run_asv(project, "run", "v0.26.0^!", "--bench", "track_kernels")
    run_asv(project, "publish")
    site = json.loads((project / "reports/asv/index.json").read_text())
    assert {"v0.25.0", "v0.26.0", "v0.27.0.post1"} < set(site["tags"])
    assert "mine.it_n64.track_kernels" in site["benchmarks"]
    commit = site["revision_to_hash"][str(site["tags"]["v0.26.0"])]
    link = f'id="{commit}"><a href="https://github.com/apache/tvm/tree/v0.26.0"'
    assert link in (project / "reports/asv" / site["show_commit_url"].rstrip("#")).read_text()
    (graph,) = project.glob("reports/asv/graphs/arch-*/**/mine.it_n64.track_kernels.json")
    assert [values[0] for _, values in json.loads(graph.read_text())] == [2, 2]


@pytest.mark.usefixtures("private_cache")
@pytest.mark.long
def test_clone_timeline_supports_run_compare_find_continuous_and_publish(project):
    patches = (
        [history.UNCHANGED] * 2 + [history.UNBUILDABLE, history.UNCHANGED] + [history.UNFUSED] * 2
    )
    commits = history.make_history(project / "tvm", patches)
    history.run_git(project / "tvm", "tag", "v0.27.0.post1", commits[0])
    history.run_git(project / "tvm", "branch", "v0.27.0.post1", commits[4])
    (project / "cases/mine.toml").write_text(make_case_toml("exp(nn.relu(x))"))
    conf = update_configuration(
        project / "asv.clone.json", repo="tvm", tvmbench={"build": history.BUILD}
    )
    kernels = "--bench", "it.track_kernels"

    assert "Skipping" in run_asv(project, "run", "ALL", *kernels, *conf, expected_status=2)
    files = [next(project.glob(f".asv/results-clone/*/{commit[:8]}-*")) for commit in commits]
    assert json.loads(files[2].read_text())["results"]["mine.it.track_kernels"][0] is None
    kernel_counts = [
        read_stored_values(file, "mine.it.track_kernels")["cpu on stock 1"]
        for file in files[:2] + files[3:]
    ]
    assert kernel_counts == [1, 1, 1, 2, 2]
    assert not list(project.glob(f"cache/build-{commits[0][:16]}*")), "a release is not built"

    table = run_asv(project, "compare", commits[0], commits[5], *conf)
    assert "|+|1|2|2|mine.it.track_kernels('cpu','on','stock',1)|" in table.replace(" ", "")
    assert "n/a" not in table
    assert commits[4][:8] in run_asv(project, "find", "HEAD", kernels[1], *conf).splitlines()[-1]
    assert "DECREASED" in run_asv(
        project, "continuous", commits[3], commits[4], *kernels, *conf, expected_status=1
    )
    run_asv(project, "publish", *conf)
    site = json.loads((project / "reports/asv-clone/regressions.json").read_text())
    assert "mine.it.track_kernels('cpu', 'on', 'stock', 1)" in [
        row[0] for row in site["regressions"]
    ]


@pytest.mark.usefixtures("private_cache")
@pytest.mark.long
def test_self_timeline_compares_commits_of_tvmbench(project):
    repo = project / "own"
    history.make_history(repo, [history.UNCHANGED])
    for name in ("src", "cases", "benchmarks"):
        shutil.copytree(ROOT / name, repo / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "asv.conf.json"):
        shutil.copy(ROOT / name, repo)
    rules = repo / "src/tvmbench/tuned/__init__.py"
    assert "[ReshapeToView(), " in rules.read_text()
    for text in (rules.read_text(), rules.read_text().replace("[ReshapeToView(), ", "[")):
        rules.write_text(text)
        history.run_git(repo, "add", "--all")
        history.run_git(repo, "commit", "-m", "Change the rules")
    conf = update_configuration(project / "asv.own.json", repo="own")
    table = run_asv(
        project, "continuous", "HEAD~", "HEAD", "-b", "tuned_copy_kernels", *conf, expected_status=1
    )
    assert "track_tuned_copy_kernels('cpu', 'on', 'tuned', 1)" in table
    run_asv(project, "publish", *conf)
    benchmarks = json.loads((project / ".asv/results-own/benchmarks.json").read_text())
    assert get_rules_version("cpu") not in benchmarks["mine.it_n64.track_tuned_time"]["version"]


def test_history_restarts_only_when_the_computation_changes(case_file):
    def get_versions(text):
        (benchmark_class,) = benchmarks_for([case_file(text)]).values()
        return {
            name: benchmark.version
            for name, benchmark in inspect.getmembers(benchmark_class, inspect.isfunction)
            if "track_" in name
        }

    versions = get_versions(CASE)
    assert get_versions(CASE + "about = 'New prose.'") == versions
    assert set(get_versions(CASE.replace("512", "256")).values()).isdisjoint(versions.values())
    rules_version = get_rules_version("cpu")
    for name, version in versions.items():
        assert version.endswith(rules_version) == ("track_tuned_" in name)


def test_benchmark_instance_has_no_attributes_for_asv_to_search(case_file):
    (benchmark_class,) = benchmarks_for([case_file(CASE)]).values()
    assert "mine.it_n64.track_time" in dir(benchmark_class)
    assert dir(benchmark_class()) == []


def test_run_rejects_parallel_builds(tmp_path):
    _, options = make_clone_project(tmp_path, [history.UNCHANGED] * 2, CASE)
    command = "run", "ALL", "--parallel", "2", "--bench", "track_kernels", *options
    assert "can't be used with --parallel" in run_asv(tmp_path, *command, expected_status=1)
