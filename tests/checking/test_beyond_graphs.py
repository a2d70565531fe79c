"""Defects that no graph can express."""

import subprocess

import pytest

from tvmbench.environments.installs import find_environment
from tvmbench.releases import RELEASES, matches_release

PROGRAM = """
from tvm import te, topi
topi.nn.conv2d_winograd_weight_transform(te.placeholder((4, 5, 3, 3)), 4)
"""


@pytest.mark.parametrize("version", [release.version for release in RELEASES])
@pytest.mark.long
def test_topi_winograd_weight_transform_raises_since_0_26(version):
    command = [find_environment(version).python, "-c", PROGRAM]
    completed_process = subprocess.run(command, capture_output=True, text=True)
    if matches_release([">=0.26"], version):
        assert "AssertionError" in completed_process.stderr
    else:
        assert completed_process.returncode == 0, completed_process.stderr
