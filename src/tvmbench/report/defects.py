"""Builds the commands that reproduce the known defects of a report's cases."""

from collections.abc import Sequence
from itertools import pairwise

from tvmbench.model.saved import Defect, History, SavedComparison, SavedRun
from tvmbench.report.formatting import format_command


def _get_case_arguments(saved: SavedRun | SavedComparison | History, case: str) -> Sequence[str]:
    """Return the arguments that load and compile `case`, without `--tvm SPEC` and `--tuning`."""
    if isinstance(saved, History):
        return list(filter(None, [saved.case_files.get(case)]))
    run = saved.new if isinstance(saved, SavedComparison) else saved
    return [
        argument
        for previous, argument in pairwise(["", *run.arguments])
        if argument not in ("--tvm", "--tuning") and previous != "--tvm"
    ]


def list_affected_releases(defect: Defect) -> list[str]:
    return [version for version, is_affected in defect.releases.items() if is_affected]


def format_check_command(
    saved: SavedRun | SavedComparison | History, case: str, defect: Defect
) -> str:
    """Return the `check` command that reproduces `defect` on the latest affected release."""
    options = ["--tvm", releases[-1]] if (releases := list_affected_releases(defect)) else []
    for condition in filter(None, defect.where.split(", ")):
        axis, first_value, *_ = condition.split()
        options += [f"--{axis}", first_value]
    return format_command("check", [*_get_case_arguments(saved, case), *options], case)
