"""The iteration space of a loop, whose bounds may differ between the interpreter's lanes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tvmbench.model import tir
from tvmbench.reference.tir.errors import NotEvaluable
from tvmbench.reference.tir.expressions import Evaluator
from tvmbench.reference.tir.lanes import NODE_COST

MAX_LANE_COUNT = 2**20
"""The approximate maximum number of lanes in a loop nest. Longer loops run in chunks."""


@dataclass(frozen=True)
class IterationSpace:
    loop: tir.For
    axis: int
    start: Any
    step: Any
    trip_counts: Any
    max_trip_count: int

    @classmethod
    def from_loop(cls, evaluator: Evaluator, loop: tir.For, axis: int) -> Self:
        start, extent, step = evaluator.evaluate_indices([loop.start, loop.extent, loop.step])
        if evaluator.lanes.is_executed(np.asarray(step <= 0)):
            raise NotEvaluable(f"the step of the loop over {loop.variable.name} is not positive")
        trip_counts = maximum = -(-extent // step)
        if not isinstance(trip_counts, int):
            maximum = evaluator.lanes.select_active((), trip_counts)[0].max(initial=0)
        return cls(loop, axis, start, step, trip_counts, max(int(maximum), 0))

    def enter_iteration(self, evaluator: Evaluator, number: Any) -> bool:
        """Bind the loop's variable, and return whether any lane has the iteration `number`."""
        variable = self.loop.variable
        value = np.asarray(self.start + number * self.step).astype(variable.dtype)
        evaluator.lanes.values[variable] = value[()]
        evaluator.lanes.add_work(NODE_COST + value.size)
        if isinstance(self.trip_counts, int):
            return self.trip_counts > 0
        return evaluator.apply_condition(number < self.trip_counts)

    def enter_chunk(self, evaluator: Evaluator, numbers: range) -> bool:
        """Bind the loop's variable to all `numbers`, and return whether any lane is active."""
        lanes = evaluator.lanes
        lanes.shape[self.axis] = len(numbers)
        if len(numbers) == 1:
            return self.enter_iteration(evaluator, numbers.start)
        array = lanes.align_to_axis(np.arange(numbers.start, numbers.stop), self.axis)
        return self.enter_iteration(evaluator, array)

    def get_iteration_numbers(self, evaluator: Evaluator) -> Any:
        """Return the 1-based iteration numbers of the current chunk, along the loop's axis."""
        numbers = np.arange(1, evaluator.lanes.shape[self.axis] + 1)
        return evaluator.lanes.align_to_axis(numbers, self.axis)


def split_range(numbers: range, chunk_size: int) -> Iterator[range]:
    return (numbers[start : start + chunk_size] for start in range(0, len(numbers), chunk_size))
