"""Benchmarks that a user writes for ASV, beside those that tvmbench generates."""

import json

import pytest
from support import history, make_case_toml
from support.asv_project import (
    make_clone_project,
    make_project,
    run_asv,
)

# These avoid the slow import of TVM. Only a commit's TVM has `_patch.py`, which holds a number.
BENCHMARKS = """
import subprocess
from importlib.util import find_spec
from pathlib import Path

NUMBER = int(Path(find_spec("tvm").origin).with_name("_patch.py").read_text())


def track_number():
    return NUMBER


def track_number_in_subprocess():
    code = "from importlib.util import find_spec; print(find_spec('tvm').origin, end='')"
    origin = subprocess.check_output(["python", "-c", code], text=True)
    return int(Path(origin).with_name("_patch.py").read_text())


class Cached:
    def setup_cache(self):
        return NUMBER

    def track_number(self, cached_number):
        return cached_number
"""
RELEASE_BENCHMARK = """
def track_minor_version():
    import sys

    sys.modules["torch"] = None  # TVM would import it, which triples the time
    import tvm

    return int(tvm.__version__.split(".")[1])
"""


def read_values(file):
    rows = json.loads(file.read_text())["results"]
    return {name: row[0] and row[0][0] for name, row in rows.items()}


@pytest.mark.usefixtures("private_cache")
def test_benchmark_runs_on_the_commits_tvm_or_fails(tmp_path):
    patches = [history.UNBUILDABLE, "7"]
    commits, options = make_clone_project(tmp_path, patches, make_case_toml("exp(x)"))
    (tmp_path / "benchmarks/ordinary.py").write_text(BENCHMARKS)
    output = run_asv(tmp_path, "run", "ALL", "--bench", "ordinary", *options, expected_status=2)
    assert "Skipping" in output
    files = [next(tmp_path.glob(f".asv/results-clone/*/{commit[:8]}-*")) for commit in commits]
    values = [list(read_values(file).values()) for file in files]
    assert values == [[None] * 3, [7] * 3]


@pytest.mark.long
def test_benchmark_runs_on_the_releases_wheel(tmp_path):
    project = make_project(tmp_path, make_case_toml("exp(x)"))
    (project / "benchmarks/ordinary.py").write_text(RELEASE_BENCHMARK)
    run_asv(project, "run", "v0.26.0^!", "--bench", "ordinary")
    (file,) = project.glob(".asv/results/*/*-tvmbench-*.json")
    assert read_values(file) == {"ordinary.track_minor_version": 26}
