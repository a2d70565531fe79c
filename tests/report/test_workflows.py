import re
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from support import ROOT


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
@pytest.mark.parametrize("file", [*sorted(ROOT.glob(".github/workflows/*")), ROOT / "docs/ci.md"])
def test_workflows_pass_actionlint(file):
    text = file.read_text()
    workflow = re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1] if file.suffix == ".md" else text
    process = subprocess.run(["actionlint", "-"], input=workflow, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "")


def test_documented_workflow_uses_supported_python_and_model_extras():
    text = (ROOT / "docs/ci.md").read_text()
    pattern = r'setup-python@.*?python-version: "(.*?)".*?run: pip install "(.*?)"'
    version, requirement = re.search(pattern, text, re.DOTALL).groups()
    assert version == (ROOT / ".python-version").read_text().strip()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = Requirement(requirement).extras
    assert {"onnx", "torch"} <= extras <= set(project["optional-dependencies"])
