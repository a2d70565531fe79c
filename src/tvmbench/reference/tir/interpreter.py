"""Calls a TIR function on NumPy arguments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmbench.model import tir
from tvmbench.reference.operators.table import Array
from tvmbench.reference.perturbation import Jitter
from tvmbench.reference.tir.dependences import analyze_loops
from tvmbench.reference.tir.errors import Dependence, NotEvaluable, UnwrittenResult
from tvmbench.reference.tir.expressions import Evaluator
from tvmbench.reference.tir.lanes import Lanes
from tvmbench.reference.tir.memory import Storage, compute_row_major_strides
from tvmbench.reference.tir.statements import Executor, LoopPlan

WORK_LIMIT = 2e10
"""The maximum work units per call. A unit is one element of a simple operation, 1 to 2 ns."""


@dataclass(frozen=True)
class UninitialisedTensor:
    """An output argument. The function must write every element of it."""

    shape: tuple[int, ...]
    dtype: str


def bind_sizes(
    values: dict[tir.Variable, Any], expressions: Sequence[tir.Expression], sizes: Sequence[int]
) -> None:
    """Bind each unbound variable in `expressions` to the corresponding entry of `sizes`."""
    for expression, size in zip(expressions, sizes, strict=False):
        while isinstance(expression, tir.Operation) and expression.name == "Cast":
            expression = expression.operands[0]
        if isinstance(expression, tir.Variable) and expression not in values:
            values[expression] = np.dtype(expression.dtype).type(size)


class Interpreter:
    """Interprets one function. Loop dependences found in one call are reused in the next."""

    def __init__(self, function: tir.Function) -> None:
        self._function, self._plan = function, LoopPlan(analyze_loops(function))
        self._loop_depth = max(
            (loop.axis + 1 for loop in self._plan.properties.values()), default=0
        )
        stores = (node for node in tir.walk_nodes(*function.body) if isinstance(node, tir.Store))
        self._written = {store.target.buffer.owner for store in stores}
        self.work = 0.0
        """The work of the last call."""

    def call(
        self, arguments: Sequence[Any], jitter: Jitter | None = None, work_limit: float = WORK_LIMIT
    ) -> dict[int, Array]:
        """Return the final contents of each buffer that the function writes, by parameter index.

        Each of `arguments` is an array, a number or an `UninitialisedTensor`, and is not modified.
        Raise `NotEvaluable` if the function is unsupported or has undefined behaviour.
        """
        if len(arguments) != (count := len(self._function.parameters)):
            raise NotEvaluable(f"it has {count} parameters, and gets {len(arguments)} arguments")
        self.work = 0.0
        while True:
            evaluator = Evaluator(Lanes(self._loop_depth, work_limit), jitter)
            evaluator.lanes.work = self.work
            try:
                with np.errstate(all="ignore"):
                    self._bind_arguments(evaluator, arguments)
                    Executor(evaluator, self._plan).run_function(self._function)
                return self._collect_results(evaluator, arguments)
            except Dependence as dependence:
                storage = dependence.buffer and evaluator.memory.storages[dependence.buffer]
                self._plan.resolve_dependence(dependence, storage.size if storage else 0)
            finally:
                self.work = evaluator.lanes.work

    def _bind_arguments(self, evaluator: Evaluator, arguments: Sequence[Any]) -> None:
        values, buffers = evaluator.lanes.values, {}
        for parameter, argument in zip(self._function.parameters, arguments, strict=True):
            if isinstance(parameter, tir.Variable):
                values[parameter] = np.asarray(argument).astype(parameter.dtype)[()]
            else:
                buffers[parameter] = argument
        for buffer, argument in buffers.items():
            sizes = [*argument.shape, *compute_row_major_strides(argument.shape)]
            bind_sizes(values, [buffer.offset, *buffer.shape, *buffer.strides], [0, *sizes])
        for buffer, argument in buffers.items():
            layout = evaluator.evaluate_layout(buffer)
            expected = f"{buffer.dtype}{list(layout.shape)}"
            actual = f"{argument.dtype}{list(argument.shape)}"
            if expected != actual or buffer.lane_count > 1 or layout.offset:
                raise NotEvaluable(f"its parameter {buffer.name} is {expected}, and gets {actual}")
            size, is_written = math.prod(argument.shape), None
            if isinstance(argument, UninitialisedTensor):
                data, is_written = np.zeros(size, buffer.dtype), np.zeros(max(size, 1), bool)
            else:
                data = np.array(argument, copy=buffer in self._written or None).ravel()
            # An inactive lane reads element 0, even of an empty buffer.
            data = data if size else np.zeros(1, buffer.dtype)
            storage = Storage(data, is_written, layout, size, is_parameter=True)
            evaluator.memory.storages[buffer] = storage

    def _collect_results(self, evaluator: Evaluator, arguments: Sequence[Any]) -> dict[int, Array]:
        results = {}
        for index, buffer in enumerate(self._function.parameters):
            is_result = buffer in self._written or isinstance(arguments[index], UninitialisedTensor)
            if isinstance(buffer, tir.Buffer) and is_result:
                storage = evaluator.memory.storages[buffer]
                if storage.is_written is not None and not storage.is_written[: storage.size].all():
                    raise UnwrittenResult(f"it does not write every element of {buffer.name}")
                results[index] = storage.data[: storage.size].reshape(storage.layout.shape)
        return results
