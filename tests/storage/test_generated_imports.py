"""The names that generated files in users' repositories import must keep working."""

import subprocess
import sys

from tvmbench.model.messages import Settings

ASV_PROJECT = ["asv.plugin", "asv.tracking:benchmarks_for"]
IMPORTED_CASES = ["worker.capture.replay:module_at", "worker.capture.replay:passes_at"]
REPRODUCERS = [
    "model.messages:Settings",
    "tuned:get_pipeline",
    "worker.build.non_finite:get_pipeline_without_winograd",
    "worker.build.targets:user_pipeline",
]
RESOLVE = """
import pkgutil, sys
sys.modules["torch"] = None  # TVM would import it, which is slow
for name in sys.argv[1:]:
    pkgutil.resolve_name(name)
"""


def test_reproducer_passes_settings_by_position():
    settings = Settings(None, "pipelines.py:build", "directory")
    assert (settings.pipeline, settings.pipeline_directory) == ("pipelines.py:build", "directory")


def test_imported_names_exist():
    """Import them in a subprocess, because the ASV plugin patches ASV and the rest load TVM."""
    names = [f"tvmbench.{name}" for name in (*ASV_PROJECT, *IMPORTED_CASES, *REPRODUCERS)]
    process = subprocess.run(
        [sys.executable, "-c", RESOLVE, *names], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
