"""Runs a module's kernels, both for the exact result and for the perturbed runs."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmbench.model import tir
from tvmbench.reference.evaluate import Apply, apply_rounding
from tvmbench.reference.operators.table import Array
from tvmbench.reference.perturbation import Jitter
from tvmbench.reference.tir.errors import NotEvaluable
from tvmbench.reference.tir.interpreter import WORK_LIMIT, Interpreter

_PERTURBATION_WORK_LIMIT = WORK_LIMIT / 4


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return (first.shape, first.tobytes()) == (second.shape, second.tobytes())
    return bool(first == second)


class KernelRunner:
    """Perturbs each kernel's results, and also its operations until the work limit is reached."""

    def __init__(self) -> None:
        self._interpreters: dict[tir.Function, Interpreter] = {}
        self._last_calls: dict[tir.Function, tuple[Sequence[Any], dict[int, Array]]] = {}
        self._remaining_work = _PERTURBATION_WORK_LIMIT

    def run(self, kernel: tir.Function, arguments: Sequence[Any], apply: Apply) -> dict[int, Array]:
        """Return the buffers that `kernel` writes, by parameter index, perturbed by `apply`."""
        if kernel not in self._interpreters:
            self._interpreters[kernel] = Interpreter(kernel)
        results = None
        if isinstance(apply, Jitter) and self._remaining_work > 0:
            interpreter = self._interpreters[kernel]
            # A perturbed index may be out of bounds, although the exact one is not.
            with contextlib.suppress(NotEvaluable):
                results = interpreter.call(arguments, apply, self._remaining_work)
            self._remaining_work -= interpreter.work
        if results is None:
            results = self._run_exactly(kernel, arguments)
        return {index: apply_rounding(result, apply) for index, result in results.items()}

    def _run_exactly(self, kernel: tir.Function, arguments: Sequence[Any]) -> dict[int, Array]:
        previous_arguments, results = self._last_calls.get(kernel, (None, {}))
        if previous_arguments is None or not all(
            map(_are_equal, previous_arguments, arguments, strict=True)
        ):
            try:
                results = self._interpreters[kernel].call(arguments)
            except NotEvaluable as error:
                raise type(error)(f"in the TIR function {kernel.name}, {error}") from None
            self._last_calls[kernel] = arguments, results
        return results
