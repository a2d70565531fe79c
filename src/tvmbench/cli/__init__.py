"""The command-line interface. Commands defer their slow imports, to keep `--help` fast."""

from tvmbench.cli import bisect, compare, doctor, fuzz, import_cases, init, report, run, show, tune
from tvmbench.cli.command_registry import app

__all__ = [
    "app",
    "bisect",
    "compare",
    "doctor",
    "fuzz",
    "import_cases",
    "init",
    "report",
    "run",
    "show",
    "tune",
]
