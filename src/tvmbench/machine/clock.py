"""Pins a process's threads to processors, and times Python calls."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tvmbench.machine.processors import order_by_physical_core
from tvmbench.model.messages import compute_calls_per_sample


def pin_threads(count: int, first: int = 0) -> None:
    """Pin the calling thread and the other threads to `count` processors. Linux only.

    The calling thread gets the usable processor at index `first`. Libraries pin only their worker
    threads, so an unpinned caller can share a worker's processor for an entire measurement.
    """
    if sys.platform == "linux":
        usable = sorted(os.sched_getaffinity(os.getppid()))
        order = order_by_physical_core(usable[first:] + usable[:first])
        caller_processor, *other_processors = itertools.islice(itertools.cycle(order), count)
        caller = threading.get_native_id()
        tasks = {int(task.name) for task in Path("/proc/self/task").iterdir()}
        assignments = zip(
            sorted(tasks - {caller, os.getpid()}),
            itertools.cycle(other_processors or [caller_processor]),
        )
        for thread, processor in [(caller, caller_processor), *assignments]:
            os.sched_setaffinity(thread, {processor})


def measure_seconds_per_call(call: Callable[[], object], seconds: float = 0.002) -> float:
    """Return the mean time of `call` over about `seconds`, after a warm-up of the same duration."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        call()
        calls += 1
    number = compute_calls_per_sample(elapsed / calls, seconds)
    start = time.perf_counter()
    for _ in range(number):
        call()
    return (time.perf_counter() - start) / number
