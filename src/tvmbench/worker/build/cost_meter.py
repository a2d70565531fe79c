"""Measure a compilation's CPU time per pass and its peak memory."""

import contextlib
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Generator

from tvmbench.model.messages import CompileCost


def _get_peak_rss_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class CostMeter:
    """Accumulates CPU time per stage. Unlike wall time, it does not depend on other workers."""

    def __init__(self) -> None:
        self._seconds: dict[str | None, float] = defaultdict(float)
        self._start_time, self._is_running = 0.0, False
        self._bytes_before = _get_peak_rss_bytes()

    @contextlib.contextmanager
    def measure(self) -> Generator[None]:
        self._start_time, self._is_running = time.process_time(), True
        yield
        self.record_elapsed(None)
        self._is_running = False

    def record_elapsed(self, stage: str | None) -> None:
        """Add the CPU time since the previous call to `stage`. None means outside any pass."""
        if self._is_running:
            now = time.process_time()
            self._seconds[stage] += now - self._start_time
            self._start_time = now

    def collect_cost(self, default_stage: str) -> CompileCost:
        """Return and reset the accumulated cost. Time outside passes goes to `default_stage`."""
        self.record_elapsed(None)
        stages = {name or default_stage: seconds for name, seconds in self._seconds.items()}
        self._seconds.clear()
        return CompileCost(stages, max(_get_peak_rss_bytes() - self._bytes_before, 1))
