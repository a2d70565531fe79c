"""The state of an interpretation that runs many loop iterations at once.

Each level of loop nesting has an array axis, and the last axis holds the lanes of a vector. A value
is a NumPy scalar, or an array with all those axes, with size 1 on each axis where it is constant.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmbench.model import tir
from tvmbench.reference.tir.errors import UndefinedBehavior, WorkLimitExceeded

NODE_COST = 3000
"""The work of evaluating one node, in addition to one unit for each element."""
# A loop's total work is extrapolated once it has used this fraction of the work limit.
_SAMPLED_FRACTION = 0.01
_LIMIT_MESSAGE = "its loops exceed the interpreter's work limit"


@dataclass
class Scope:
    """A range of iterations of a loop that run at once."""

    loop: tir.For
    """The loop to serialize if the iterations depend on each other."""
    iterations: Any
    """The 1-based iteration numbers, along the loop's axis."""
    tracked: frozenset[tir.Buffer] = frozenset()
    """The buffers whose accesses are checked for dependences."""
    accumulated: frozenset[tir.Buffer] = frozenset()
    """The buffers that several of the iterations may accumulate into."""


def intersect_masks(first: Any, second: Any) -> Any:
    """Return the conjunction of two masks. None selects every lane."""
    return second if first is None else first if second is None else first & second


def has_any(condition: Any) -> bool:
    """Return `condition.any()`, avoiding that call's overhead for a scalar."""
    return bool(condition.any() if condition.ndim else condition)


class Lanes:
    def __init__(self, loop_depth: int, work_limit: float) -> None:
        self.shape = [1] * (loop_depth + 1)
        self.values: dict[tir.Variable, Any] = {}
        self.scopes: list[Scope] = []
        self.mask: Any = None
        """The lanes that execute the current node."""
        self.selected: Any = None
        """The lanes that use the current node's value. A `Select` executes both of its arms."""
        self.work, self.work_limit = 0.0, work_limit
        self._deferred_error: Exception | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def align_to_axis(self, array: Any, axis: int) -> Any:
        shape = [1] * len(self.shape)
        shape[axis] = -1
        return array.reshape(shape)

    def add_work(self, work: float) -> None:
        self.work += work
        if self.work > self.work_limit:
            raise WorkLimitExceeded(_LIMIT_MESSAGE)

    def iter_with_work_estimate[T](self, iterations: Iterable[T], count: int) -> Iterator[T]:
        """Yield `iterations`. Raise early if `count` iterations would exceed `work_limit`."""
        initial_work = self.work
        for completed_count, iteration in enumerate(iterations, 1):
            yield iteration
            work = self.work - initial_work
            is_representative = completed_count > 1 and work > self.work_limit * _SAMPLED_FRACTION
            if (
                is_representative
                and initial_work + work * count / completed_count > self.work_limit
            ):
                raise WorkLimitExceeded(_LIMIT_MESSAGE)

    def is_executed(self, condition: Any) -> bool:
        """Return whether `condition` holds in a lane that executes the current node."""
        return has_any(condition) and has_any(intersect_masks(condition, self.mask))

    def is_used(self, condition: Any) -> bool:
        """Return whether `condition` holds in a lane that uses the current node's value."""
        return has_any(condition) and self.is_executed(intersect_masks(condition, self.selected))

    def report_error(self, error: Exception) -> None:
        """Raise `error`, or defer it while an undetected dependence may be its cause."""
        if not self.scopes:
            raise error
        self._deferred_error = self._deferred_error or error

    def check_trap(self, condition: Any, message: str) -> None:
        """Report undefined behaviour if `condition` holds in an executing lane."""
        if self.is_executed(condition):
            self.report_error(UndefinedBehavior(message))

    def check_poison(self, condition: Any, message: str) -> None:
        """Report undefined behaviour if `condition` holds in a lane whose value is used."""
        if self.is_used(condition):
            self.report_error(UndefinedBehavior(message))

    def close_scope(self) -> None:
        self.scopes.pop()
        if self._deferred_error and not self.scopes:
            raise self._deferred_error

    def select_active(self, shape: Any, *arrays: Any) -> list[Any]:
        """Broadcast `arrays` to at least `shape`, and flatten their executing lanes in order."""
        shape = np.broadcast_shapes(shape, np.shape(self.mask), *map(np.shape, arrays))
        self.add_work(NODE_COST * 8 + math.prod(shape) * 2 * len(arrays))
        broadcast = [np.broadcast_to(array, shape) for array in arrays]
        if self.mask is None:
            return [array.ravel() for array in broadcast]
        mask = np.broadcast_to(self.mask, shape)
        return [array[mask] for array in broadcast]
