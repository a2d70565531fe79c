"""Times two programs against each other, in a new pair of processes for each sample."""

import contextlib
import ctypes
import functools
import itertools
import operator
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from tvmbench.analysis.anomalies import find_anomaly_candidates
from tvmbench.analysis.ratio_estimate import Pair
from tvmbench.analysis.sequential_test import confirm_ratio_above
from tvmbench.checking.case_run import CaseRun
from tvmbench.checking.devices import retry_on_device_loss
from tvmbench.ipc.process import WorkerProcess
from tvmbench.ipc.protocols import Runnable, TimesInterleaved
from tvmbench.measuring.interleaving import (
    choose_processors,
    measure_interleaved,
    measure_time_sliced,
    needs_time_slices,
)
from tvmbench.model.change import Anomaly
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import KernelSubset, Placement, compute_calls_per_sample
from tvmbench.model.variant import Variant

_SAMPLES_PER_DEVICE_SESSION = 7
_PAIRS_PER_LINK = 2
# Calls of 0.3 s or more skip shared-page placement: page faults are negligible, and the extra calls
# that locate the buffers are too expensive.
_MAX_PLACED_CALL_SECONDS = 0.3
# If a call takes 0.1 s or more and its changed kernels take at most half of that, only those
# kernels are timed.
_MIN_SUBSET_CALL_SECONDS, _MAX_SUBSET_FRACTION = 0.1, 0.5
# The call counts of a time-sliced pair follow from the estimated times. An estimate that is too
# high by this factor, as on a busy machine, would bias every pair, so it is replaced.
_MAX_ESTIMATE_ERROR = 1.5
type _Programs = Sequence[WorkerProcess[Runnable] | None]
"""The process that holds each side's program. None stands for the program that was checked."""


@dataclass(frozen=True)
class Side:
    """One of the two programs in a paired timing."""

    run: CaseRun
    variant: Variant
    changed_launches: Sequence[int] = ()
    """The indices of the kernel launches that the other side lacks."""


class ProgramPair:
    """Samples (base, new) seconds per call. A sample is None if it was unreliable."""

    def __init__(self, base: Side, new: Side) -> None:
        self._sides = base, new
        self._is_on_device = base.run.worker.has_device(base.variant.target)
        self._streams: dict[bool | None, Iterator[Pair | None]] = {}

    def sample(self) -> Pair | None:
        """Time the programs as they were linked for their checks."""
        return self._sample_stream(None)

    def sample_relinked(self, restarted: bool = True) -> Pair | None:
        """Time the programs at other addresses, and with `restarted`, in a second TVM process.

        The address of a program's code can change its time by 10% in every pair.
        """
        return self._sample_stream(restarted)

    def _sample_stream(self, restarted: bool | None) -> Pair | None:
        if self._is_on_device:
            return retry_on_device_loss(lambda: _measure_on_device(self._sides))
        if restarted not in self._streams:
            self._streams[restarted] = self._iter_pairs(restarted)
        return next(self._streams[restarted], None)

    @functools.cached_property
    def _host_timing(self) -> _HostTiming:
        return _HostTiming(self._sides)

    def _iter_pairs(self, restarted: bool | None) -> Iterator[Pair | None]:
        """Yield pairs indefinitely. Unless `restarted` is None, relink after every second pair."""
        batch_indices = itertools.count()
        while True:
            programs: _Programs = (None, None)
            if restarted is not None:
                programs = map_concurrently(
                    lambda side: side.run.builds.relink_program(side.variant, restarted),
                    self._sides,
                )
            pair_count = 0
            while pair_count < _PAIRS_PER_LINK:
                batch = self._host_timing.measure_batch(programs, next(batch_indices))
                pair_count += len(batch)
                yield from batch
            for program in filter(None, programs):
                program.close()


class _HostTiming:
    """Times two programs on this machine's CPU. The constructor estimates their times per call."""

    def __init__(self, sides: Sequence[Side]) -> None:
        self._sides = sides
        self._thread_count = max(
            side.run.builds.get_build(side.variant).get_thread_count(side.variant.threads)
            for side in sides
        )
        self._subsets: Sequence[KernelSubset] = ()
        self._estimates = self._estimate_seconds()
        is_long = min(self._estimates) >= _MIN_SUBSET_CALL_SECONDS
        if is_long and all(side.changed_launches for side in sides):
            base, new = map_concurrently(_save_changed_kernels, sides)
            if base and new and base.share <= _MAX_SUBSET_FRACTION:
                self._subsets = base, new
                self._estimates = self._estimate_seconds()

    def measure_batch(self, programs: _Programs, batch_index: int) -> list[Pair | None]:
        """Measure one pair on each processor that `choose_processors` gives, concurrently."""
        is_sliced = needs_time_slices(self._estimates, self._thread_count)
        processors = choose_processors(is_exclusive=is_sliced or self._thread_count > 1)
        with contextlib.ExitStack() as stack:
            # All processes start before any is timed, because starting one disturbs the others.
            timer_pairs = map_concurrently(
                lambda processor: self._start_timers(programs, processor, is_sliced, stack),
                processors,
            )
            if is_sliced:
                pairs = [self._measure_sliced(timer_pairs[0], batch_index)]
            else:
                pairs = map_concurrently(
                    lambda timers: measure_interleaved(
                        timers, self._estimates, self._thread_count, batch_index
                    ),
                    timer_pairs,
                )
        return [pair and self._add_unchanged_kernels(pair) for pair in pairs]

    def _measure_sliced(
        self, timers: Sequence[WorkerProcess[TimesInterleaved]], batch_index: int
    ) -> Pair | None:
        pair = measure_time_sliced(timers, self._estimates, batch_index)
        if (
            pair
            and max(map(operator.truediv, self._estimates, pair, strict=True)) > _MAX_ESTIMATE_ERROR
        ):
            self._estimates = list(pair)
            return None
        return pair

    def _add_unchanged_kernels(self, pair: Pair) -> Pair:
        """Convert the times of the kernel subsets, if those were timed, to times of whole calls."""
        unchanged = pair[0] * (1 / self._subsets[0].share - 1) if self._subsets else 0
        return pair[0] + unchanged, pair[1] + unchanged

    def _estimate_seconds(self) -> list[float]:
        def warm_up(index: int) -> float:
            with self._start_timer(index, None, Placement(1, 0)) as timer:
                return timer.call.warm_up()

        if self._thread_count > 1:
            return [warm_up(0), warm_up(1)]
        return map_concurrently(warm_up, range(2))

    def _start_timers(
        self, programs: _Programs, processor: int, is_sliced: bool, stack: contextlib.ExitStack
    ) -> list[WorkerProcess[TimesInterleaved]]:
        is_placed = max(self._estimates) < _MAX_PLACED_CALL_SECONDS
        pages = _create_shared_pages(stack) if is_placed else None
        # A time-sliced process is stopped in the middle of a call, so it needs buffers of its own.
        placement = Placement(1, random.getrandbits(32), processor, pages, not is_sliced)
        return map_concurrently(
            lambda index: stack.enter_context(self._start_timer(index, programs[index], placement)),
            range(2),
        )

    def _start_timer(
        self, index: int, program: WorkerProcess[Runnable] | None, placement: Placement
    ) -> WorkerProcess[TimesInterleaved]:
        builds, variant = self._sides[index].run.builds, self._sides[index].variant
        placement = replace(placement, threads=variant.threads)
        if self._subsets:
            return builds.start_subset_timer(variant, placement, program, self._subsets[index])
        return builds.start_host_timer(variant, placement, program)


def _save_changed_kernels(side: Side) -> KernelSubset | None:
    directory = tempfile.mkdtemp(dir=side.run.oracle.directory)
    placement = Placement(side.variant.threads, 0)
    with side.run.builds.start_host_timer(side.variant, placement) as timer:
        return timer.call.save_kernel_subset(side.changed_launches, directory)


def _measure_on_device(sides: Sequence[Side]) -> Pair | None:
    """Time the sides consecutively, in random order, because a device has one session at a time."""
    seconds, devices = {}, list[str]()
    for index in random.sample(range(2), 2):
        run, variant = sides[index].run, sides[index].variant
        placement = Placement(variant.threads, 0, device=next(iter(devices), None))
        timer, device = run.builds.start_device_timer(variant, placement)
        with timer:
            devices.append(device)
            call_count = compute_calls_per_sample(timer.call.warm_up())
            samples = timer.call.sample(call_count, _SAMPLES_PER_DEVICE_SESSION)
            seconds[index] = statistics.median(samples)
    return (seconds[0], seconds[1]) if devices[0] == devices[1] else None


def map_concurrently[S, T](function: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """Apply `function` to `items` on two threads. They start in random order, to avoid a bias."""
    with ThreadPoolExecutor(2) as pool:
        order = random.sample(range(len(items)), len(items))
        futures = {index: pool.submit(function, items[index]) for index in order}
        return [futures[index].result() for index in range(len(items))]


def confirm_anomalies(
    run: CaseRun, times: Mapping[Variant, tuple[str | None, float]]
) -> Iterator[Anomaly]:
    """Yield the anomalies that `times` suggest and that a paired timing confirms."""
    for candidate in find_anomaly_candidates(times):
        programs = ProgramPair(Side(run, candidate.baseline), Side(run, candidate.variant))
        # An anomaly is only a note, so a failure to confirm it must not end the run.
        with contextlib.suppress(WorkerFailure):
            if ratio := confirm_ratio_above(programs.sample, candidate.threshold):
                variants = candidate.variant, candidate.baseline
                yield Anomaly(run.case.id, *variants, candidate.message, ratio)


def _create_shared_pages(stack: contextlib.ExitStack) -> str | None:
    """Return the path of an in-memory file that both timers map, or None if this is not Linux."""
    if sys.platform != "linux":
        return None
    # The builds of Python that uv installs have no `os.memfd_create`.
    descriptor = ctypes.CDLL(None).memfd_create(b"tvmbench", 0)
    stack.callback(os.close, descriptor)
    os.ftruncate(descriptor, 2**60)  # sparse: only the pages that are accessed use memory
    return f"/proc/{os.getpid()}/fd/{descriptor}"
