"""Copies the repository's ASV configuration to a temporary project, and runs ASV there."""

import itertools
import json
import os
import shutil
import subprocess
import sys

from support import ROOT, history

ONE_VARIANT = "only = { fusion = 'on', schedule = 'stock', threads = 1 }"


def make_project(directory, cases):
    """Create an ASV project in `directory`, whose only case file has the text `cases`."""
    for configuration in ROOT.glob("asv.*.json"):
        shutil.copy(configuration, directory)
    for name in ("benchmarks", "benchmarks_cuda"):
        shutil.copytree(ROOT / name, directory / name)
    (directory / "cases").mkdir()
    (directory / "cases/mine.toml").write_text(cases)
    return directory


def make_clone_project(directory, patches, cases, **settings):
    """Create a project with a TVM clone of `patches`. Return its commits and ASV's options."""
    commits = history.make_history(make_project(directory, cases) / "tvm", patches)
    settings |= {"repo": "tvm", "tvmbench": {"build": history.BUILD}}
    return commits, update_configuration(directory / "asv.clone.json", **settings)


def get_variables(directory):
    """Return environment variables that keep ASV's machine file in `directory`."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expandvars("$HOME/.cache")
    return {**os.environ, "HOME": str(directory), "XDG_CACHE_HOME": cache}


def run_asv(directory, *arguments, expected_status=0):
    process = subprocess.run(
        [sys.executable, "-m", "asv", *arguments],
        cwd=directory,
        env=get_variables(directory),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert process.returncode == expected_status, process.stdout + process.stderr
    return process.stdout


def update_configuration(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return "--config", str(file)


def read_stored_values(file, name, column="result"):
    document = json.loads(file.read_text())
    row = dict(zip(document["result_columns"], document["results"][name], strict=False))
    keys = (" ".join(values).replace("'", "") for values in itertools.product(*row["params"]))
    return dict(zip(keys, row[column], strict=True))
