import ast
import importlib
import json

import pytest
from support import run_tvmbench
from support.asv_project import run_asv


@pytest.mark.long
def test_init_output_works_with_pytest_and_asv(pytester):
    assert run_tvmbench("init").returncode == 0
    pytester.runpytest_subprocess("-k", "on-stock-1").assert_outcomes(passed=2)
    run_asv(pytester.path, "run", "--bench", "batch1.track_kernels")
    (file,) = pytester.path.glob(".asv/*/*/*-tvmbench-*.json")
    results = json.loads(file.read_text())["results"]
    assert results["example.dense_softmax_batch1.track_kernels"][0][0] == 2


def test_init_preserves_existing_files(tmp_path):
    existing_files = {
        "asv.conf.json": "{}",
        "benchmarks/suite.py": "",
        "tox.ini": "[pytest]\naddopts = -q",
    }
    for name, text in existing_files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert "asv run --config asv.tvm.json" in run_tvmbench("init", tmp_path).stdout
    assert {name: (tmp_path / name).read_text() for name in existing_files} == existing_files
    assert not (tmp_path / "pytest.ini").exists()
    assert json.loads((tmp_path / "asv.tvm.json").read_text())["benchmark_dir"] == "tvm_benchmarks"

    (case := tmp_path / "cases/example.toml").write_text("edited")
    assert (run_tvmbench("init", tmp_path).returncode, case.read_text()) == (2, "edited")


def test_init_writes_importable_suite_for_clone(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "python/tvm").mkdir(parents=True)
    (tmp_path / "python/tvm/__init__.py").touch()
    assert "asv run NEW" in run_tvmbench("init", tmp_path).stdout
    suite = ast.parse((tmp_path / "benchmarks/suite.py").read_text())
    for statement in (node for node in suite.body if isinstance(node, ast.ImportFrom)):
        for alias in statement.names:
            assert hasattr(importlib.import_module(statement.module), alias.name)
