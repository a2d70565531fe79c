"""Times calls from Python, of a whole program or of a subset of its kernels."""

import functools
import time
from collections.abc import Callable
from typing import Any

from tvmbench.machine.clock import measure_seconds_per_call, pin_threads
from tvmbench.model.messages import InterleavingPlan, KernelSubset, Placement
from tvmbench.tvm_api.failure_attribution import attribute_failures
from tvmbench.tvm_api.runtime import load_tensor, start_threads
from tvmbench.worker.execute.interleaving import sample_interleaved
from tvmbench.worker.execute.stack_offsets import call_at_stack_offset

_WARM_UP_SECONDS = 0.003


def pin(placement: Placement) -> None:
    if placement.processor is not None or placement.threads > 1:
        pin_threads(placement.threads, placement.processor or 0)


class CallTimer:
    """Times a function from Python, which is accurate for calls of 0.1 ms or more."""

    def __init__(self, call: Callable[[], object], threads: int) -> None:
        self._call, self._threads = call, threads

    def _time_calls(self, number: int = 1, clock: Callable[[], float] = time.perf_counter) -> float:
        start = clock()
        for _ in range(number):
            self._call()
        return (clock() - start) / number

    def sample(self, number: int, repeat: int) -> tuple[float, ...]:
        """Warm up, and return the seconds per call of `repeat` samples of `number` calls."""
        with attribute_failures():
            self._call()
            return tuple(self._time_calls(number) for _ in range(repeat))

    def warm_up(self) -> float:
        """Warm up past page faults and thread start-up. Return the estimated seconds per call."""
        times = list[float]()
        # The first call is mostly page faults, so the warm-up counts it only if it is slow.
        while sum(times[1:]) < _WARM_UP_SECONDS and sum(times) < 10 * _WARM_UP_SECONDS:
            with attribute_failures():
                times.append(self._time_calls())
        # Python's overhead dominates a call under 0.1 ms, so time such a call in a loop.
        return min(times) if min(times) > 1e-4 else max(min(self.sample(10, 3)), 1e-8)

    def time_from_python(self) -> float:
        """Return the seconds per call including Python's overhead, as for a peer library."""
        with attribute_failures():
            return measure_seconds_per_call(self._call)

    def measure_interleaved(self, plan: InterleavingPlan, offset: int) -> list[float | None]:
        calls = plan.calls
        sample = (lambda: self.sample(calls, 1)[0]) if calls else self._time_calls
        with attribute_failures():
            return call_at_stack_offset(
                offset, lambda: sample_interleaved(plan, sample, self._threads)
            )

    def measure_cpu_seconds(self, number: int, offset: int) -> float:
        """Return this thread's CPU seconds per call, including its spin-wait for the pool."""
        with attribute_failures():
            return call_at_stack_offset(offset, lambda: self._time_calls(number, time.thread_time))


def create_kernel_subset_timer(
    library: Any, kernel_subset: KernelSubset, placement: Placement
) -> CallTimer:
    """Return a timer for the launches of `kernel_subset`, whose kernels are in `library`."""
    start_threads(placement.threads)
    load = functools.cache(load_tensor)
    launches = [
        (
            library[name],
            [load(argument) if isinstance(argument, str) else argument for argument in arguments],
        )
        for name, arguments in kernel_subset.launches
    ]
    pin(placement)
    return CallTimer(lambda: [kernel(*args) for kernel, args in launches], placement.threads)
