"""Keeps the state that ASV commands share in one machine's results directory."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

from asv.benchmarks import Benchmarks
from asv.console import log
from asv.util import UserError
from filelock import FileLock, Timeout

from tvmbench.asv.stored import list_commits_with_gaps
from tvmbench.storage.paired_log import PairedLog

_LOCK_FILE = "run.lock"
_UNUSABLE_DIRECTORY = "unusable"
"""Contains an empty file for each commit that was skipped because its TVM was unusable."""


@contextlib.contextmanager
def lock_results(machine_directory: Path) -> Generator[None]:
    """Hold the lock on `machine_directory`, waiting for any command that holds it.

    A command reads the results and the paired log, measures, and writes them back. Two concurrent
    commands would overwrite each other's times and select different anchors.
    """
    machine_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(machine_directory / _LOCK_FILE)
    try:
        held_lock = lock.acquire(timeout=0)
    except Timeout:
        log.info(f"Waiting for another ASV command that is writing to {machine_directory}")
        log.flush()
        held_lock = lock.acquire()
    with held_lock:
        yield


def mark_unusable(machine_directory: Path, commit: str, is_unusable: bool) -> None:
    """Record whether the TVM of `commit` was unusable, in which case the next run retries it."""
    marker = machine_directory / _UNUSABLE_DIRECTORY / commit
    if is_unusable:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    else:
        marker.unlink(missing_ok=True)


def list_unfinished_commits(conf: Any, machine_directory: Path) -> set[str]:
    """Return the commits that previous runs marked as unusable or left with missing timings."""
    commits = {file.name for file in machine_directory.glob(f"{_UNUSABLE_DIRECTORY}/*")}
    if (paired_log := PairedLog(machine_directory)).gaps:
        with contextlib.suppress(UserError):  # no benchmarks have been discovered yet
            commits |= list_commits_with_gaps(paired_log, Benchmarks.load(conf))
    return commits
