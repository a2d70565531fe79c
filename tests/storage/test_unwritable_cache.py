"""Only a command that has to install or build a TVM needs a writable cache."""

import pytest
from support import make_case_toml, run_tvmbench

from tvmbench.environments.installer import install
from tvmbench.storage.cache import FINISHED
from tvmbench.storage.paired_log import Anchor, PairedLog

VARIANT = "--fusion", "on", "--schedule", "stock", "--threads", "1"


@pytest.fixture
def unwritable_cache(tmp_path, monkeypatch):
    """Put the cache below a regular file, where not even root can create it."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("TVMBENCH_CACHE", str(tmp_path / "file/cache"))


@pytest.mark.usefixtures("unwritable_cache")
def test_html_report_is_written(case_file, tmp_path):
    report = tmp_path / "report.html"
    process = run_tvmbench("check", case_file(make_case_toml("exp(x)")), *VARIANT, "--html", report)
    assert (process.returncode, process.stderr) == (0, "")
    assert "mine/it" in report.read_text()


@pytest.mark.usefixtures("unwritable_cache")
def test_paired_log_is_written(tmp_path):
    anchor = Anchor("series", "processor", "commit", 1.0, "commit")
    PairedLog(tmp_path).add(anchor)
    assert PairedLog(tmp_path).list_anchors("series", "processor") == [anchor]


@pytest.mark.usefixtures("unwritable_cache")
def test_installation_fails_and_names_cache_variable(case_file):
    process = run_tvmbench("check", case_file(make_case_toml("exp(x)")), "--tvm", "0.26.0")
    assert process.returncode == 3
    assert process.stderr.endswith("set TVMBENCH_CACHE to a writable directory\n")


def test_finished_environment_needs_no_lock(tmp_path):
    python = tmp_path / "environment/bin/python"
    python.parent.mkdir(parents=True)
    python.touch()
    (tmp_path / "environment" / FINISHED).write_text("numpy")
    (tmp_path / "environment.lock").mkdir()  # a directory can't be opened as a lock file
    assert install(tmp_path / "environment", ["numpy"], "NumPy", print) == str(python)
