"""Interleaves two processes on the same CPUs, so that load and frequency affect both equally."""

import contextlib
import itertools
import math
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait

import numpy as np

from tvmbench.analysis.ratio_estimate import Pair
from tvmbench.ipc.process import WorkerProcess
from tvmbench.ipc.protocols import TimesInterleaved
from tvmbench.machine.description import get_current_processor_index
from tvmbench.machine.processors import count_usable_processors, order_by_physical_core
from tvmbench.model.messages import InterleavingPlan, compute_calls_per_sample

type Timers = Sequence[WorkerProcess[TimesInterleaved]]
# The machine's speed varies within a call this long, so such calls are time-sliced. The first
# limit is for single-threaded programs, the second for multithreaded ones.
_LONG_CALL_SECONDS, _LONG_PARALLEL_CALL_SECONDS = 0.004, 0.01
_SAMPLE_SECONDS = 0.00015
_CONTEXT_SWITCH_SECONDS = 0.0002
# An untimed call precedes each sample to wake the thread pool, unless a call takes this long.
_NEGLIGIBLE_WAKE_UP_SECONDS = 0.002
# The duration of a pair, by batch index. Most of a pair's error is sampling noise and not process
# bias, so a few long pairs reach a verdict sooner than many short ones.
_PAIR_SECONDS = 0.2, 0.3, 0.4
# The stack is aligned to 16 bytes, and a cache line has 64.
_STACK_OFFSET_COUNT = 4
_MIN_SAMPLES_PER_ROUND = 3
_SLICE_SECONDS = 0.001
_SLICED_PAIR_SECONDS = 0.2
# The log ratios of CPU time and of wall-clock time may differ by this much in a time-sliced pair.
_MAX_CLOCK_DISAGREEMENT = 0.2


def needs_time_slices(estimates: Sequence[float], thread_count: int) -> bool:
    limit = _LONG_CALL_SECONDS if thread_count == 1 else _LONG_PARALLEL_CALL_SECONDS
    return max(estimates) >= limit


def choose_processors(is_exclusive: bool) -> list[int]:
    """Return the indices, among the usable processors, on which pairs are timed concurrently.

    There are two, on different physical cores if possible. There is one if `is_exclusive`, or if
    processes cannot be pinned.
    """
    first = get_current_processor_index()
    if is_exclusive or sys.platform != "linux" or count_usable_processors() < 2:
        return [first]
    usable = sorted(os.sched_getaffinity(0))
    return [first, usable.index(order_by_physical_core(usable[first:] + usable[:first])[1])]


def measure_interleaved(
    timers: Timers, estimates: Sequence[float], thread_count: int, batch_index: int
) -> Pair | None:
    """Return each side's seconds per call, or None if other processes disturbed most samples.

    `estimates` are approximate seconds per call. There is one round at each stack offset. The side
    that runs second finds the shared buffers cached, so each side runs first in half of the rounds.
    """
    max_batched_seconds = _SAMPLE_SECONDS / 2 if thread_count == 1 else _NEGLIGIBLE_WAKE_UP_SECONDS
    call_count = None
    if max(estimates) <= max_batched_seconds:
        call_count = compute_calls_per_sample(max(estimates), _SAMPLE_SECONDS)
    cycle_seconds = sum(estimates) * ((call_count or 0) + 1) + _CONTEXT_SWITCH_SECONDS
    round_seconds = _PAIR_SECONDS[min(batch_index, len(_PAIR_SECONDS) - 1)] / _STACK_OFFSET_COUNT
    sample_count = max(round(round_seconds / cycle_seconds), _MIN_SAMPLES_PER_ROUND)
    base_samples, log_ratios = [], []
    for offset, first in enumerate(random.sample([0, 0, 1, 1], _STACK_OFFSET_COUNT)):
        samples = _run_round(timers, first, sample_count, call_count, offset)
        order = first, 1 - first
        timeline = [(side, samples[side][index]) for index in range(sample_count) for side in order]
        # A round's first sample has cold caches. In the first round, the second sample has too.
        adjacent = [dict(pair) for pair in itertools.pairwise(timeline[1 if offset else 2 :])]
        valid = [(base, new) for pair in adjacent if (base := pair[0]) and (new := pair[1])]
        if 2 * len(valid) < len(adjacent):
            return None
        base_samples += [base for base, _ in valid]
        log_ratios.append(statistics.median(math.log(new / base) for base, new in valid))
    base_seconds = statistics.median(base_samples)
    return base_seconds, base_seconds * math.exp(statistics.median(log_ratios))


def _run_round(
    timers: Timers, first: int, sample_count: int, call_count: int | None, offset: int
) -> list[list[float | None]]:
    """Return each side's samples. The sides signal each other through two named pipes."""
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(2) as pool:
        pipes = [f"{directory}/{side}" for side in range(2)]
        for pipe in pipes:
            os.mkfifo(pipe)

        def sample_side(side: int) -> list[float | None]:
            peer_pid = timers[1 - side].pid
            plan = InterleavingPlan(
                sample_count, call_count, pipes[side], pipes[1 - side], peer_pid, side == first
            )
            return timers[side].call.measure_interleaved(plan, offset)

        # A named pipe discards its contents while no process has it open.
        with open(pipes[0], "r+b", 0), open(pipes[1], "r+b", 0):  # noqa: PTH123
            futures = [pool.submit(sample_side, side) for side in range(2)]
            completed, pending = wait(futures, return_when=FIRST_EXCEPTION)
            if pending:  # one side failed, and the other is blocked or stopped
                timers[futures.index(next(iter(completed)))].close()
                timers[futures.index(next(iter(pending)))].resume()
            for future in completed:
                future.result()
            return [future.result() for future in futures]


def measure_time_sliced(
    timers: Timers, estimates: Sequence[float], batch_index: int
) -> Pair | None:
    """Return each side's CPU seconds per call, with the sides alternating every millisecond.

    One call runs at most two rounds, too few to cover every stack offset. `batch_index` therefore
    selects the offsets, and which side runs first and loads the shared inputs into the caches.
    """
    call_count = compute_calls_per_sample(2 * max(estimates), _SLICED_PAIR_SECONDS)
    round_count = min(call_count, 2)
    # A side that is several times faster makes that many more calls, to run for equally long.
    call_counts = [
        call_count // round_count * int(max(estimates) / seconds) for seconds in estimates
    ]
    offsets = range(batch_index * round_count, (batch_index + 1) * round_count)
    rounds = [_run_sliced_round(timers, call_counts, offset) for offset in offsets]
    (base, new), wall_seconds = np.mean(rounds, axis=0).tolist()
    # CPU time misses a program that blocks, as on a lock, so it is checked against wall-clock time.
    log_ratio = math.log(new / base)
    disagreement = abs(math.log(wall_seconds[1] / wall_seconds[0]) - log_ratio)
    return (base, new) if disagreement < max(_MAX_CLOCK_DISAGREEMENT, abs(log_ratio) / 2) else None


def _run_sliced_round(
    timers: Timers, call_counts: Sequence[int], offset: int
) -> tuple[list[float], list[float]]:
    """Return each side's CPU seconds per call, and its runnable wall-clock seconds per call."""
    wall_seconds, order = [0.0, 0.0], (offset % 2, 1 - offset % 2)
    for timer in timers:
        timer.pause()
    with ThreadPoolExecutor(2) as pool:
        futures: list[Future[float]] = [
            pool.submit(timer.call.measure_cpu_seconds, call_count, offset)
            for timer, call_count in zip(timers, call_counts, strict=True)
        ]
        try:
            while running := [side for side in order if not futures[side].done()]:
                for side in running:
                    with contextlib.suppress(ProcessLookupError):  # its future raises the cause
                        start_time = time.perf_counter()
                        timers[side].resume()
                        time.sleep(_SLICE_SECONDS)
                        timers[side].pause()
                        wall_seconds[side] += (time.perf_counter() - start_time) / call_counts[side]
        finally:
            for timer in timers:
                with contextlib.suppress(ProcessLookupError):
                    timer.resume()
    return [future.result() for future in futures], wall_seconds
