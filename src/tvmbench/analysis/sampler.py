"""The sampling loop that every measurement uses, and the rules that stop it."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

type Source[T] = Callable[[], T | None]
"""Takes one sample, or returns None to reject a sample that another process disturbed."""

_MAX_CONSECUTIVE_REJECTIONS = 12


@dataclass(frozen=True)
class StoppingRule[T]:
    """The conditions that end one stage of sampling. The first that holds ends it."""

    is_decided: Callable[[Sequence[T]], bool] = lambda _: False
    """Evaluated after each accepted sample, once there are at least `min_count` samples."""
    min_count: int = 1
    max_attempts: float = math.inf
    """The limit on this stage's samples, including rejected ones."""
    timeout: float = math.inf
    """The limit on `Sampler.seconds_spent`, which includes earlier stages."""
    get_timeout_factor: Callable[[Sequence[T]], float] = lambda _: 1
    """Scales `timeout`, depending on the samples so far."""
    attempts_before_timeout: int = 1
    """`timeout` applies only once the sampler has made this many attempts."""


class Sampler:
    """Runs the stages of one measurement, and starts no sample that would overrun `budget` seconds.

    A stage also ends after 12 consecutive rejections, because the machine is then too busy.
    """

    def __init__(self, budget: float = math.inf) -> None:
        self.seconds_spent = 0.0
        self._budget, self._attempt_count = budget, 0
        # A source may measure two samples in one attempt, and then return the second at no cost.
        self._recent_seconds = deque([0.0], maxlen=2)

    def collect[T](self, source: Source[T], rule: StoppingRule[T]) -> list[T]:
        """Sample `source` until `rule` stops it, and return the accepted samples."""
        return list(self.iter_samples(source, rule))

    def iter_samples[T](self, source: Source[T], rule: StoppingRule[T]) -> Iterator[T]:
        """Yield the accepted samples. Only calls of `source` add to `seconds_spent`."""
        samples: list[T] = []
        stage_attempts = rejection_count = 0
        is_decided = False
        while not is_decided and self._has_time_left(rule, samples):
            if (
                stage_attempts >= rule.max_attempts
                or rejection_count >= _MAX_CONSECUTIVE_REJECTIONS
            ):
                return
            start_time = time.monotonic()
            sample = source()
            self._recent_seconds.append(time.monotonic() - start_time)
            self.seconds_spent += self._recent_seconds[-1]
            self._attempt_count, stage_attempts = self._attempt_count + 1, stage_attempts + 1
            rejection_count = rejection_count + 1 if sample is None else 0
            if sample is not None:
                samples.append(sample)
                is_decided = len(samples) >= rule.min_count and rule.is_decided(samples)
                yield sample

    def _has_time_left[T](self, rule: StoppingRule[T], samples: Sequence[T]) -> bool:
        if self.seconds_spent + max(self._recent_seconds) >= self._budget:
            return False
        if self._attempt_count < rule.attempts_before_timeout or self.seconds_spent < rule.timeout:
            return True
        return self.seconds_spent < rule.timeout * rule.get_timeout_factor(samples)


class Recording[T]:
    """Stores the accepted samples of `source` in `samples`, so that they can be used again."""

    def __init__(self, source: Source[T], samples: Iterable[T] = ()) -> None:
        self._source, self.samples = source, list(samples)

    def replay(self) -> Source[T]:
        """Return a source that repeats the stored samples, and then takes and stores new ones."""
        indices = itertools.count()

        def sample() -> T | None:
            if (index := next(indices)) < len(self.samples):
                return self.samples[index]
            if (new_sample := self._source()) is not None:
                self.samples.append(new_sample)
            return new_sample

        return sample


def map_source[T, U](convert: Callable[[T], U], source: Source[T]) -> Source[U]:
    """Return a source that applies `convert` to each accepted sample of `source`."""
    return lambda: None if (sample := source()) is None else convert(sample)
