"""Detects a hang from CPU time and scheduler states, so that machine load causes no timeout."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence

import psutil

from tvmbench.model.failures import WorkerFailure

_SAMPLES_PER_TIMEOUT = 40
_MIN_SAMPLE_INTERVAL, _MAX_SAMPLE_INTERVAL = 0.05, 3.0
# A process that is not blocked but gets no CPU time fails after max(factor * timeout, minimum).
_STALL_TIMEOUT_FACTOR, _MIN_STALL_SECONDS = 10, 60.0
_SUSPENDED_STATES = {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_DISK_SLEEP}
_PS_STATES = {"R": psutil.STATUS_RUNNING, "T": psutil.STATUS_STOPPED, "U": psutil.STATUS_DISK_SLEEP}


def _list_thread_states(processes: Sequence[psutil.Process]) -> list[str]:
    """Return the scheduler state of each thread. Linux accepts a thread ID as a process ID."""
    states: list[str] = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            for thread in process.threads():
                with contextlib.suppress(psutil.Error):
                    states.append(psutil.Process(thread.id).status())
    return states


def _list_process_states(processes: Sequence[psutil.Process]) -> list[str]:
    """Return the scheduler state of each process, from `ps`.

    On macOS, psutil reports a sleeping process as running, and only root can list its threads.
    """
    pids = ",".join(str(process.pid) for process in processes)
    listing = subprocess.run(["ps", "-o", "state=", "-p", pids], capture_output=True, text=True)
    return [_PS_STATES.get(state[0], psutil.STATUS_SLEEPING) for state in listing.stdout.split()]


def _sum_cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    """Sum the CPU time of `processes`, including that of the children that they have reaped."""
    seconds = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


class Watchdog:
    """Estimates how long the process `pid` and its descendants would have run on an idle machine.

    A sampling interval counts in full if every thread is blocked, as in a deadlock. Otherwise only
    the CPU time per runnable thread counts, which excludes waiting for a CPU and being stopped.
    `excluded_pids` are descendants that have watchdogs of their own.
    """

    def __init__(
        self, pid: int, get_timeout: Callable[[], float], excluded_pids: Collection[int] = ()
    ) -> None:
        self._pid, self._get_timeout, self._excluded_pids = pid, get_timeout, excluded_pids
        interval = get_timeout() / _SAMPLES_PER_TIMEOUT
        self._interval = min(max(interval, _MIN_SAMPLE_INTERVAL), _MAX_SAMPLE_INTERVAL)
        self._sample_time = time.monotonic()
        self._cpu_seconds: float | None = None
        self._charged_seconds = self._stalled_seconds = 0.0

    @property
    def seconds_until_sample(self) -> float:
        return max(self._sample_time + self._interval - time.monotonic(), 0)

    def has_expired(self) -> bool:
        """Take a sample if one is due, and return whether the timeout has expired.

        Raises `WorkerFailure` if the process has stalled, as when it is stopped and never resumed.
        """
        if not self.seconds_until_sample:
            self._take_sample()
        timeout = self._get_timeout()
        if self._stalled_seconds >= max(_STALL_TIMEOUT_FACTOR * timeout, _MIN_STALL_SECONDS):
            cause = f"the worker was suspended or got no CPU time for {self._stalled_seconds:.0f} s"
            raise WorkerFailure(cause, by_tvm=False)
        return self._charged_seconds >= timeout

    def kill_descendants(self) -> None:
        """Kill the programs that the process has started, such as nvcc."""
        for process in self._list_processes()[1:]:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _list_processes(self) -> list[psutil.Process]:
        try:
            processes = [psutil.Process(self._pid)]
            descendants = processes[0].children(recursive=True)  # each after its parent
        except psutil.Error:
            return []
        pids = {self._pid}
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                if process.pid not in self._excluded_pids and process.ppid() in pids:
                    pids.add(process.pid)
                    processes.append(process)
        return processes

    def _take_sample(self) -> None:
        processes = self._list_processes()
        list_states = _list_thread_states if sys.platform == "linux" else _list_process_states
        states, cpu_seconds = list_states(processes), _sum_cpu_seconds(processes)
        now = time.monotonic()
        # A much longer interval means that the watchdog's own process was suspended.
        elapsed = min(now - self._sample_time, 2 * self._interval)
        # Short calls are never sampled, so the first interval has no baseline and counts in full.
        cpu_delta = elapsed if self._cpu_seconds is None else cpu_seconds - self._cpu_seconds
        self._sample_time, self._cpu_seconds = now, cpu_seconds

        runnable_count = states.count(psutil.STATUS_RUNNING)
        is_blocked = not runnable_count and _SUSPENDED_STATES.isdisjoint(states)
        charge = elapsed if is_blocked else min(cpu_delta / max(runnable_count, 1), elapsed)
        if charge > 0:
            self._charged_seconds += charge
            self._stalled_seconds = 0.0
        else:
            self._stalled_seconds += elapsed
