"""Times work on this machine's GPU through the CUDA driver, for both TVM and PyTorch."""

import ctypes
import statistics
from collections.abc import Callable

from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import GPU_FLUSH_BYTES, GPU_SAMPLE_CALLS

_CUDA_ERROR_NOT_READY = 600
# This many cache flushes take about 20 ms on an H100, enough to enqueue thousands of launches.
_MAX_FLUSH_COUNT = 256


class GpuTimer:
    """Times calls that enqueue work on the default stream of the current CUDA context.

    Each call is enqueued behind cache flushes that are still running. The GPU therefore starts it
    with a cold cache, and never waits for the host between the two events.
    """

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._flush_buffer, self._start_event, self._end_event = (
            ctypes.c_void_p() for _ in range(3)
        )
        self._flush_bytes, self._flush_count = ctypes.c_size_t(GPU_FLUSH_BYTES), 1
        self._call_driver("cuMemAlloc_v2", ctypes.byref(self._flush_buffer), self._flush_bytes)
        for event in (self._start_event, self._end_event):
            self._call_driver("cuEventCreate", ctypes.byref(event), 0)

    def _call_driver(self, function_name: str, *args: object) -> None:
        if status := getattr(self._driver, function_name)(*args):
            raise WorkerFailure(f"{function_name} returned CUDA error {status}", by_tvm=False)

    def measure_median(self, call: Callable[[], object], count: int = GPU_SAMPLE_CALLS) -> float:
        """Return the median GPU time of `count` calls, in seconds."""
        return statistics.median(self._measure_call(call) for _ in range(count))

    def _measure_call(self, call: Callable[[], object]) -> float:
        # If `call` synchronizes, the loop ends at `_MAX_FLUSH_COUNT`, and host time is included.
        while not self._enqueue_call(call) and self._flush_count < _MAX_FLUSH_COUNT:
            self._flush_count *= 2
        milliseconds = ctypes.c_float()
        events = self._start_event, self._end_event
        self._call_driver("cuEventSynchronize", self._end_event)
        self._call_driver("cuEventElapsedTime", ctypes.byref(milliseconds), *events)
        return milliseconds.value / 1000

    def _enqueue_call(self, call: Callable[[], object]) -> bool:
        """Enqueue `call`, and return whether the GPU has not yet reached `_start_event`."""
        self._call_driver("cuCtxSynchronize")
        for _ in range(self._flush_count):
            self._call_driver("cuMemsetD8Async", self._flush_buffer, 0, self._flush_bytes, None)
        self._call_driver("cuEventRecord", self._start_event, None)
        call()
        self._call_driver("cuEventRecord", self._end_event, None)
        return bool(self._driver.cuEventQuery(self._start_event) == _CUDA_ERROR_NOT_READY)
