"""Histories that released commits of tvmbench started continue with the current code.

Each directory in `histories/` is the output of `asv run` at the commit of tvmbench that it is named
for. That run measured `CASE` at `FIRST_COMMIT`.
"""

import inspect
import json
import shutil
from pathlib import Path

import pytest
from support import history, make_case_toml
from support.asv_project import make_clone_project, read_stored_values, run_asv

from tvmbench.asv.tracking import benchmarks_for
from tvmbench.storage.paired_log import PairedLog

HISTORIES = Path(__file__).with_name("histories")
ONLY = "only = { fusion = 'on', schedule = ['stock', 'tuned'], threads = 1 }"
CASE = make_case_toml("nn.relu(multiply(x, x))", "64, 64", ONLY)
FIRST_COMMIT = "5bc283d05012d0b5bb3260ed5c03d66949843385"
RESULT_FILE = f"{FIRST_COMMIT[:8]}-tvmbench-py3.14.json"
# A change to the programs that `tuned` generates restarts its histories.
HAS_CURRENT_RULES = {"82b9ad7": False, "fe55c80": True}


def read_continued_rows(origin):
    """Return the result rows of the benchmarks whose history must continue, by name."""
    document = json.loads((HISTORIES / origin / RESULT_FILE).read_text())
    return {
        name: dict(zip(document["result_columns"], row, strict=False))
        for name, row in document["results"].items()
        if HAS_CURRENT_RULES[origin] or "track_tuned_" not in name
    }


@pytest.mark.parametrize("origin", HAS_CURRENT_RULES)
def test_stored_benchmarks_keep_their_versions_and_parameters(origin, case_file):
    (benchmark_class,) = benchmarks_for([case_file(CASE)]).values()
    benchmarks = dict(inspect.getmembers(benchmark_class, inspect.isfunction))
    for name, row in read_continued_rows(origin).items():
        parameters = [list(map(repr, axis)) for axis in benchmarks[name].params]
        assert (benchmarks[name].version, parameters) == (row["version"], row["params"]), name


def test_stored_paired_log_has_the_scale_of_the_stored_time():
    times = read_stored_values(HISTORIES / "fe55c80" / RESULT_FILE, "mine.it.track_time")
    assert PairedLog(HISTORIES / "fe55c80").get_scales()[times["cpu on stock 1"]] == FIRST_COMMIT


@pytest.mark.long
@pytest.mark.alone
@pytest.mark.usefixtures("private_cache")
@pytest.mark.parametrize("origin", HAS_CURRENT_RULES)
def test_stored_history_continues_without_a_step(origin, tmp_path, monkeypatch):
    for name in ("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"):
        monkeypatch.setenv(name, "2026-01-01T00:00:00Z")
    patches = [history.UNCHANGED, "# edited"]
    commits, options = make_clone_project(tmp_path, patches, CASE, pythons=["3.14"])
    assert commits[0] == FIRST_COMMIT
    history.run_git(tmp_path / "tvm", "tag", "v0.27.0.post1", FIRST_COMMIT)
    machine = json.loads((HISTORIES / origin / "machine.json").read_text())
    name, version = machine["machine"], machine.pop("version")
    (tmp_path / ".asv-machine.json").write_text(json.dumps({name: machine, "version": version}))
    shutil.copytree(HISTORIES / origin, tmp_path / ".asv/results-clone" / name)

    run_asv(tmp_path, "run", "HEAD^!", "--machine", name, *options)
    run_asv(tmp_path, "publish", *options)
    site = tmp_path / "reports/asv-clone"
    regressions = json.loads((site / "regressions.json").read_text())["regressions"]
    # The stored compile times are unpaired, so they depend on the machine that measured them.
    assert [row[0] for row in regressions if "compile_time" not in row[0]] == []
    for benchmark, row in read_continued_rows(origin).items():
        if row["result"][0] >= 0:  # NaN for a skipped benchmark
            (graph,) = site.glob(f"graphs/arch-*/**/{benchmark}.json")
            stored_value, new_value = (values[0] for _, values in json.loads(graph.read_text()))
            assert stored_value == row["result"][0], benchmark
            assert new_value == stored_value or benchmark.endswith("compile_time"), benchmark
