"""Orders saved runs by date to form a history."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from tvmbench.analysis.steps import add_steps
from tvmbench.model.result import METRICS, Result, Status
from tvmbench.model.saved import Commit, History, SavedRun, Series
from tvmbench.model.variant import Variant

# The minimum length of a history. For two runs, `tvmbench compare` is used instead.
_MIN_RUN_COUNT = 3


def build_trends(runs: Mapping[str, SavedRun]) -> Iterator[History]:
    """Yield a history for each group of `_MIN_RUN_COUNT` or more `runs`, which are keyed by file.

    The runs in a group have the same CPU, core count and settings.
    """
    groups: dict[str, list[str]] = {}
    for file, run in sorted(runs.items(), key=lambda item: item[1].header["date"]):
        machine = run.header["machine"]
        key = machine["cpu"], machine["cores"], run.header["settings"]
        if machine["cpu"]:
            groups.setdefault(json.dumps(key, sort_keys=True), []).append(file)
    for files in groups.values():
        if len(files) >= _MIN_RUN_COUNT:
            yield _build_trend({file: runs[file] for file in files})


def _build_trend(runs: Mapping[str, SavedRun]) -> History:
    ordered = list(runs.values())
    digests = {case: digest for run in ordered for case, digest in run.digests.items()}
    rows: dict[tuple[str, Variant], list[Result | None]] = {}
    for index, run in enumerate(ordered):
        for result in run.results:
            is_current = run.digests.get(result.case) == digests.get(result.case)
            if is_current and result.status not in (Status.SKIP, Status.ERROR) and result.checked:
                rows.setdefault((result.case, result.variant), [None] * len(runs))[index] = result
    series = add_steps([entry for key, row in rows.items() for entry in _iter_series(*key, row)])
    builds = [run.header["tvm"]["build_hash"] for run in ordered]

    def drop_noise_steps(series: Series) -> Series:
        """Remove time steps between runs that have the same TVM build and the same program."""
        row = rows[series.case, series.variant]
        programs = list(zip(builds, (result and result.program for result in row), strict=True))
        real = [step for step in series.steps if programs[step.since] != programs[step.at]]
        return replace(series, steps=real) if series.quantity.endswith("time") else series

    machine = ordered[-1].header["machine"]
    return History(
        project="saved runs",
        machine={"machine": machine["cpu"], "cores": machine["cores"]},
        commits=[_make_commit(file, run.header) for file, run in runs.items()],
        series=list(map(drop_noise_steps, series)),
        descriptions={case: text for run in ordered for case, text in run.descriptions.items()},
        confirmation=["tvmbench", "compare"],
        case_files={},
    )


def _make_commit(file: str, header: Mapping[str, Any]) -> Commit:
    date = datetime.fromisoformat(header["date"])
    name = f"{date:%Y-%m-%d %H:%M} (TVM {header['tvm']['version']})"
    return Commit(name, url=None, argument=file, date=f"{date:%Y-%m-%d}")


def _iter_series(case: str, variant: Variant, row: Sequence[Result | None]) -> Iterator[Series]:
    columns: dict[str, list[Any]] = {
        "time": [result and result.seconds for result in row],
        "compile_time": [result and result.compile_seconds for result in row],
        "failed_checks": [result and result.failed_check_count for result in row],
    }
    for name in (name for name, kind in METRICS.items() if kind is int):
        columns[name] = [result and result.metrics.get(name) for result in row]
    for quantity, values in columns.items():
        if any(value is not None for value in values):
            yield Series(case, variant, quantity, values)
