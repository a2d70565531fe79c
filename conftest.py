"""Fixtures for `tests/`. The files in `cases/` are collected by tvmbench's pytest plugin."""

import functools
import textwrap

import pytest
from support import FAULTS, create_patched_tvm

from tvmbench.case.load import load_file
from tvmbench.checking import suite
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring.suite_run import run_suite
from tvmbench.model.variant import select_variants

pytest_plugins = ["pytester"]
# These case files are test data, which tvmbench's pytest plugin must not collect.
collect_ignore = ["tests/storage/releases", "tests/support"]


@pytest.fixture
def case_file(tmp_path):
    """A function that writes dedented `text` to a temporary file, and returns its path."""

    def write_case_file(text, name="mine.toml"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write_case_file


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    """Point TVMBENCH_CACHE at a temporary directory, so the user's cache is not modified."""
    monkeypatch.setenv("TVMBENCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def faulty_tvm(tmp_path_factory):
    """A source directory of the installed TVM, with the passes of support/faults.py added."""
    return create_patched_tvm(tmp_path_factory.mktemp("faulty"), FAULTS.read_text())


@pytest.fixture(scope="session")
def worker(faulty_tvm):
    with Worker(find_environment(str(faulty_tvm))) as started_worker:
        yield started_worker


@pytest.fixture
def check(worker, case_file):
    """A function that checks the cases in the TOML `text`, and returns their results."""

    def check_cases(
        text, fusion="on", schedule="stock", threads=(1,), sampling_budget=None, target="cpu"
    ):
        cases = load_file(case_file(text))
        variants = select_variants(
            target=[target], fusion=fusion.split(), schedule=schedule.split(), threads=threads
        )
        suite.validate_setup(cases, worker)
        return [
            result
            for case_results in run_suite(worker, cases, variants, sampling_budget)
            for result in case_results.results
        ]

    return check_cases


@pytest.fixture
def on_cuda(check, worker):
    """The `check` fixture for CUDA, with `tuned` and its default threads per block."""
    if not (worker.cuda.nvcc and (worker.cuda.opencl or worker.cuda.gpu)):
        pytest.skip("needs nvcc, and PoCL or a GPU")
    return functools.partial(check, schedule="tuned", threads=(0,), target="cuda")
