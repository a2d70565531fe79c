"""Two kernels that measure the machine's memory bandwidth and peak arithmetic throughput."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import s_tir, te

from tvmbench.machine.clock import measure_seconds_per_call, pin_threads
from tvmbench.model.messages import Settings
from tvmbench.tuned.core.processor import Processor
from tvmbench.tvm_api import core
from tvmbench.tvm_api.runtime import start_threads
from tvmbench.tvm_api.tir_building import create_function
from tvmbench.worker.build.targets import make_cpu_target

_TASK_COUNT = 8
_STEP_COUNT = 4000
# For less data than this, waking a second thread takes longer than moving the data.
_MIN_PARALLEL_BYTES = 2**17
# Independent accumulators: enough to hide the FMA latency, and few enough for 16 vector registers.
_CHAIN_COUNT = 12


def _define_bandwidth_kernel(
    bytes_read: int, bytes_written: int, width: int
) -> tuple[te.Tensor, te.Tensor]:
    """Define a kernel that sequentially reads about `bytes_read` and writes `bytes_written`."""
    read_count, write_count = (
        max(round(size / max(min(bytes_read, bytes_written), 1)), 1)
        for size in (bytes_read, bytes_written)
    )
    rounds = max(
        (bytes_read + bytes_written) // (_TASK_COUNT * (read_count + write_count) * width * 4), 1
    )
    read_count = max(min(read_count, bytes_read // (_TASK_COUNT * rounds * width * 4)), 1)
    source = te.placeholder((_TASK_COUNT, rounds, read_count, width), "int32")
    k = te.reduce_axis((0, read_count))
    shape = _TASK_COUNT, rounds, write_count, width
    return source, te.compute(shape, lambda t, r, _, i: te.sum(source[t, r, k, i], k), "out")


def _define_throughput_kernel(width: int) -> tuple[te.Tensor, te.Tensor]:
    source = te.placeholder((_STEP_COUNT + width,), "float32")
    k = te.reduce_axis((0, _STEP_COUNT))
    shape = _TASK_COUNT, 1, 1, width
    return source, te.compute(shape, lambda t, r, _, i: te.sum(source[k] * source[i], k), "out")


class RooflineKernels:
    """The roofline kernels, sized like the program's data so that they hit the same cache level."""

    def __init__(self, settings: Settings, read: int, written: int) -> None:
        target = make_cpu_target(settings)
        lanes = Processor.from_target(target).lanes
        self._tensors = (
            _define_bandwidth_kernel(read, written, 2 * lanes),
            _define_throughput_kernel(_CHAIN_COUNT * lanes),
        )
        self._kernels = [
            _build_kernel(*pair, lanes, target, parallel)
            for pair, parallel in zip(
                self._tensors, (read + written >= _MIN_PARALLEL_BYTES, True), strict=True
            )
        ]
        self._byte_count = sum(4 * math.prod(map(int, tensor.shape)) for tensor in self._tensors[0])
        self._operation_count = 2 * _TASK_COUNT * _STEP_COUNT * _CHAIN_COUNT * lanes

    def create_timer(self, threads: int) -> "RooflineKernels":
        """Start the thread pool and allocate the arguments. Call this in a forked child."""
        start_threads(threads)
        pin_threads(threads)
        self._calls = list(map(_bind_arguments, self._kernels, self._tensors))
        return self

    def measure_throughput(self) -> tuple[float, float]:
        """Return bytes moved per second, and arithmetic operations per second."""
        bandwidth_seconds, arithmetic_seconds = map(measure_seconds_per_call, self._calls)
        return self._byte_count / bandwidth_seconds, self._operation_count / arithmetic_seconds


def _build_kernel(
    source: te.Tensor, result: te.Tensor, lanes: int, target: Any, parallel: bool
) -> Any:
    schedule = s_tir.Schedule(create_function([source, result]))
    block = schedule.get_sblock("out")
    write_back = schedule.cache_write(block, 0, "global")
    tasks, _, repeats, stored = schedule.get_loops(write_back)
    schedule.compute_at(block, repeats, preserve_unit_loops=True)
    *_, summed, reduced = schedule.get_loops(block)
    schedule.reorder(reduced, summed)
    for loop in (stored, summed):
        outer, vector = schedule.split(loop, [None, lanes])
        schedule.unroll(outer)
        schedule.vectorize(vector)
    if parallel:
        schedule.parallel(tasks)
    schedule.decompose_reduction(block, reduced)
    return core.compile_module(schedule.mod, target)["main"]


def _bind_arguments(kernel: Any, tensors: tuple[te.Tensor, ...]) -> Callable[[], object]:
    arrays = (np.ones(tuple(map(int, tensor.shape)), str(tensor.dtype)) for tensor in tensors)
    source, result = map(core.make_tensor, arrays)
    return lambda: kernel(source, result)
