"""Installs tvmbench into an empty environment, from a wheel or from the checkout's last commit."""

import json
import subprocess
import sys

import pytest
from support import ROOT, run_tvmbench
from uv import find_uv_bin

pytestmark = pytest.mark.extended


def run_uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    run_uv("build", "--wheel", "--out-dir", directory := tmp_path_factory.mktemp("dist"), ROOT)
    return next(directory.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_supports_run_init_and_pytest(source, wheel, tmp_path):
    run_uv("venv", "--python", sys.executable, environment := tmp_path / "env")
    package = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    run_uv("pip", "install", "--python", environment, package)
    (project := tmp_path / "work").mkdir()
    for program, *arguments in (
        ["tvmbench", "run", "-k", "resnet18_head", "--fusion", "on"],
        ["tvmbench", "init"],
        ["pytest", "-k", "on-stock-1"],
    ):
        subprocess.run([environment / "bin" / program, *arguments], cwd=project, check=True)
    (report,) = project.glob("reports/*.html")
    assert "pool_reshape/resnet18_head" in report.read_text("utf-8")


def test_worker_runs_on_oldest_python_that_tvm_supports(tmp_path):
    run_uv("venv", "--python", "3.10", tmp_path)
    run_uv(
        "pip", "install", "--python", tmp_path, "apache-tvm==0.26.0", "apache-tvm-ffi==0.1.14.post1"
    )
    process = run_tvmbench(
        "run", "--tvm", tmp_path, "-k", "resnet18_head", "--json", tmp_path / "it.json"
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert json.loads((tmp_path / "it.json").read_bytes())["tvm"]["python"].startswith("3.10.")
