"""Tracks the time budget that all measurements of a comparison share."""

import contextlib
import math
import time
from collections.abc import Generator


class Budget:
    """The remaining seconds for measurements. Checks are not counted."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._remaining = seconds

    @property
    def is_spent(self) -> bool:
        return self._remaining <= 0

    @contextlib.contextmanager
    def track(self) -> Generator[float]:
        """Yield the remaining seconds, and subtract the duration of the `with` block."""
        start_time = time.monotonic()
        try:
            yield max(self._remaining, 0)
        finally:
            self._remaining -= time.monotonic() - start_time
