"""Evaluates TIR expressions with NumPy in all lanes at once. A lane is one loop iteration."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tvmbench.model import tir
from tvmbench.reference.perturbation import Jitter
from tvmbench.reference.tir.arithmetic import Arithmetic
from tvmbench.reference.tir.errors import NotEvaluable
from tvmbench.reference.tir.lanes import NODE_COST, Lanes, has_any, intersect_masks
from tvmbench.reference.tir.memory import Layout, Memory, compute_row_major_strides, to_index


class Evaluator:
    def __init__(self, lanes: Lanes, jitter: Jitter | None = None) -> None:
        self.lanes, self.memory = lanes, Memory(lanes)
        self.arithmetic = Arithmetic(lanes, jitter)

    def evaluate(self, node: tir.Expression) -> Any:
        if type(node) is tir.Variable:
            try:
                return self.lanes.values[node]
            except KeyError:
                raise NotEvaluable(f"no argument gives a value to {node.name}") from None
        if type(node) is tir.Constant:
            return node.scalar
        if type(node) is tir.Load:
            result = self.memory.load(node.buffer, self.compute_address(node))
        elif type(node) is tir.Operation:
            result = self._evaluate_operation(node)
        else:
            assert type(node) is tir.Let
            self.lanes.values[node.variable] = self.evaluate(node.value)
            result = self.evaluate(node.body)
        self.lanes.add_work(NODE_COST + result.size)
        # Convert a single element to a scalar, which is faster to process.
        return result.ravel()[0] if result.ndim and result.size == 1 else result

    def _evaluate_operation(self, node: tir.Operation) -> Any:
        match node.name, node.operands:
            case "if_then_else", (condition, true_value, false_value):
                return self._evaluate_lazily(self.evaluate(condition), true_value, false_value)
            case "And", (a, b) if node.lane_count == 1:
                return self._evaluate_lazily(self.evaluate(a), b, tir.Constant(0, "bool"))
            case "Or", (a, b) if node.lane_count == 1:
                return self._evaluate_lazily(self.evaluate(a), tir.Constant(1, "bool"), b)
            case "And" | "Or", (a, b):
                combine = np.logical_and if node.name == "And" else np.logical_or
                return combine(self.evaluate(a), self.evaluate(b))
            case "Select", (condition, true_value, false_value):
                return self._evaluate_select(self.evaluate(condition), true_value, false_value)
            case "checked_index", operands:
                index, extent = self.evaluate_indices(operands)
                return np.asarray(self.memory.check_index(index, extent, "a matched region"))
        return self.arithmetic.compute(node, [self.evaluate(operand) for operand in node.operands])

    def _evaluate_lazily(
        self, condition: Any, true_value: tir.Expression, false_value: tir.Expression
    ) -> Any:
        """Evaluate each branch only in the lanes that take it."""
        if not condition.ndim:
            return self.evaluate(true_value if condition else false_value)
        lanes, mask, results = self.lanes, self.lanes.mask, []
        for is_taken, arm in ((condition, true_value), (~condition, false_value)):
            if not isinstance(arm, tir.Constant):
                lanes.mask = intersect_masks(mask, is_taken)
            results.append(self.evaluate(arm))
        lanes.mask = mask
        return np.where(condition, *results)

    def _evaluate_select(
        self, condition: Any, true_value: tir.Expression, false_value: tir.Expression
    ) -> Any:
        """Evaluate both branches in every lane."""
        lanes, selected, results = self.lanes, self.lanes.selected, []
        for is_taken, arm in ((condition, true_value), (~condition, false_value)):
            lanes.selected = intersect_masks(selected, is_taken)
            results.append(self.evaluate(arm))
        lanes.selected = selected
        return np.where(condition, *results)

    def evaluate_indices(self, nodes: Iterable[tir.Expression]) -> list[Any]:
        return [to_index(self.evaluate(node)) for node in nodes]

    def evaluate_layout(self, buffer: tir.Buffer) -> Layout:
        shape = self.evaluate_indices(buffer.shape)
        strides = self.evaluate_indices(buffer.strides) or compute_row_major_strides(shape)
        return Layout(shape, strides, to_index(self.evaluate(buffer.offset)))

    def compute_address(self, access: tir.Load) -> Any:
        buffer = access.buffer
        layout = (
            self.evaluate_layout(buffer) if buffer.aliased else self.memory.storages[buffer].layout
        )
        indices = [self.evaluate(index) for index in access.indices]
        return self.memory.compute_address(buffer, layout, indices)

    def apply_condition(self, condition: Any) -> bool:
        """Deactivate the lanes in which `condition` is false, and return whether any is left."""
        if not condition.ndim:
            return bool(condition)
        if not condition.all():
            self.lanes.mask = intersect_masks(self.lanes.mask, condition)
            self.lanes.add_work(NODE_COST * 4 + self.lanes.mask.size)
            return has_any(self.lanes.mask)
        return True
