"""Executes TIR statements, vectorizing each loop unless it is known to carry a dependence."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tvmbench.model import tir
from tvmbench.reference.tir.dependences import LoopProperties, match_update
from tvmbench.reference.tir.errors import Dependence
from tvmbench.reference.tir.expressions import Evaluator
from tvmbench.reference.tir.iteration import MAX_LANE_COUNT, IterationSpace, split_range
from tvmbench.reference.tir.lanes import NODE_COST, Scope
from tvmbench.reference.tir.reductions import MAX_OPERAND_SIZE, ReductionRun, run_update

# The maximum element count of a privatized buffer. Iterations rarely overwrite all of a larger one.
_MAX_PRIVATE_SIZE = 4096
# A private element takes less memory than a lane, which has indices and intermediate values.
_PRIVATE_ELEMENTS_PER_LANE = 16


@dataclass
class LoopPlan:
    """The strategy for each loop. A `Dependence` privatizes a buffer or serializes a loop."""

    properties: dict[tir.For, LoopProperties]
    serial: set[tir.For] = field(default_factory=set)
    private: dict[tir.For, set[tir.Buffer]] = field(default_factory=lambda: defaultdict(set))
    """The temporaries that are privatized in each loop, with one copy per iteration."""

    def resolve_dependence(self, dependence: Dependence, buffer_size: int) -> None:
        loop, buffer = dependence.loop, dependence.buffer
        properties = self.properties[loop]
        is_privatizable = buffer in properties.privatizable and buffer_size <= _MAX_PRIVATE_SIZE
        if (
            buffer
            and is_privatizable
            and not (properties.reduction or buffer in self.private[loop])
        ):
            self.private[loop].add(buffer)
        else:
            self.serial.add(loop)
            self.private[loop].clear()


class _JumpTaken(Exception):
    def __init__(self, kind: str) -> None:
        self.kind = kind


class Executor:
    """Executes statements. Raises `Dependence` if `plan` vectorizes dependent iterations."""

    def __init__(self, evaluator: Evaluator, plan: LoopPlan) -> None:
        self._evaluator, self._lanes, self._plan = evaluator, evaluator.lanes, plan
        self._arguments = set(evaluator.lanes.values)
        self._inner_lane_counts: dict[tir.For, int] = {}

    def run_function(self, function: tir.Function) -> None:
        try:
            self._run_body(function.body)
        except _JumpTaken:
            return

    def _run_body(self, body: tir.Body) -> None:
        for statement in body:
            self._run_statement(statement)

    def _run_statement(self, statement: tir.Statement) -> None:
        evaluator, lanes = self._evaluator, self._lanes
        mask = lanes.mask
        match statement:
            case tir.Store():
                self._run_store(statement)
            case tir.Bind(variable, value):
                lanes.values[variable] = evaluator.evaluate(value)
            case tir.If():
                condition = evaluator.evaluate(statement.condition).astype(bool)
                if evaluator.apply_condition(condition):
                    self._run_body(statement.body)
                lanes.mask = mask
                if statement.else_body and evaluator.apply_condition(~condition):
                    self._run_body(statement.else_body)
            case tir.For():
                self._run_loop(statement)
            case tir.While():
                while evaluator.apply_condition(
                    evaluator.evaluate(statement.condition).astype(bool)
                ):
                    if not self._run_iteration(statement.body):
                        break
            case tir.Allocate(buffer):
                evaluator.memory.allocate(buffer, evaluator.evaluate_layout(buffer))
            case tir.Assert(condition):
                lanes.check_trap(~evaluator.evaluate(condition), "one of its assertions fails")
            case tir.Jump(kind):
                if mask is not None:  # only some lanes jump
                    raise Dependence(lanes.scopes[-1].loop)
                raise _JumpTaken(kind)
        lanes.mask = mask

    def _run_store(self, store: tir.Store) -> None:
        evaluator, buffer = self._evaluator, store.target.buffer
        for scope in reversed(self._lanes.scopes):
            if buffer.owner in scope.accumulated and (update := match_update(store)):
                run_update(evaluator, update, scope.loop, may_reorder=False)
                return
        value = evaluator.evaluate(store.value)
        evaluator.memory.store(buffer, evaluator.compute_address(store.target), value)

    def _run_iteration(self, body: tir.Body) -> bool:
        """Run the `body` of a serial loop, and return whether the loop continues."""
        self._lanes.add_work(NODE_COST * 2)
        try:
            self._run_body(body)
        except _JumpTaken as jump:
            if jump.kind == "return":
                raise
            return jump.kind == "continue"
        return True

    def _get_space(self, loop: tir.For) -> IterationSpace:
        return IterationSpace.from_loop(self._evaluator, loop, self._plan.properties[loop].axis)

    def _run_loop(self, loop: tir.For) -> None:
        space, reduction = self._get_space(loop), self._plan.properties[loop].reduction
        if not space.max_trip_count:
            return
        if loop in self._plan.serial:
            self._run_serially(space)
        elif not reduction:
            self._run_in_chunks(space)
        else:
            spaces = [space, *map(self._get_space, reduction.loops[1:])]
            run = ReductionRun(self._evaluator, reduction, spaces)
            if run.lane_count > MAX_OPERAND_SIZE:
                self._run_serially(space)
            else:
                run.run(self._run_statement)

    def _run_serially(self, space: IterationSpace) -> None:
        numbers: Iterable[int] = range(space.max_trip_count)
        if not self._plan.properties[space.loop].has_jump:
            numbers = self._lanes.iter_with_work_estimate(numbers, space.max_trip_count)
        for number in numbers:
            is_active = space.enter_iteration(self._evaluator, number)
            if not (is_active and self._run_iteration(space.loop.body)):
                break

    def _run_in_chunks(self, space: IterationSpace) -> None:
        evaluator, lanes, loop = self._evaluator, self._lanes, space.loop
        properties, private = self._plan.properties[loop], self._plan.private[loop]
        chunk_size = max(MAX_LANE_COUNT // (lanes.count * self._count_inner_lanes(loop)), 1)
        chunks, mask = split_range(range(space.max_trip_count), chunk_size), lanes.mask
        for numbers in lanes.iter_with_work_estimate(
            chunks, -(-space.max_trip_count // chunk_size)
        ):
            lanes.add_work(NODE_COST * 12)
            if space.enter_chunk(evaluator, numbers):
                scope = Scope(loop, space.get_iteration_numbers(evaluator))
                if len(numbers) > 1:
                    scope.tracked = properties.tracked - private
                    scope.accumulated = properties.accumulated
                lanes.scopes.append(scope)
                for buffer in private:
                    layout = evaluator.memory.storages[buffer].layout
                    evaluator.memory.allocate(buffer, layout).private_to = loop
                try:
                    self._run_body(loop.body)
                except _JumpTaken:
                    raise Dependence(loop) from None
                lanes.close_scope()
            lanes.mask, lanes.shape[space.axis] = mask, 1

    def _estimate_size(self, extent: tir.Expression) -> int:
        """Return the maximum of `extent` if it is known before the current loop runs, else 1."""
        is_known = tir.find_variables(extent) <= self._arguments and not tir.find_accesses(extent)
        return max(int(np.max(self._evaluator.evaluate(extent))), 1) if is_known else 1

    def _count_inner_lanes(self, loop: tir.For) -> int:
        """Estimate the maximum number of lanes or private elements in one iteration of `loop`."""
        if loop not in self._inner_lane_counts:
            allocations = tuple(map(tir.Allocate, self._plan.private[loop]))
            self._inner_lane_counts[loop] = self._count_lanes(allocations + loop.body)
        return self._inner_lane_counts[loop]

    def _count_lanes(self, body: tir.Body) -> int:
        counts = [1]
        for statement in body:
            match statement:
                case tir.Allocate(buffer):
                    size = math.prod(map(self._estimate_size, buffer.shape))
                    counts.append(size // _PRIVATE_ELEMENTS_PER_LANE)
                case tir.If():
                    counts.append(self._count_lanes(statement.body + statement.else_body))
                case tir.While():
                    counts.append(self._count_lanes(statement.body))
                case tir.For():
                    is_serial = statement in self._plan.serial
                    adds_lanes = not (is_serial or self._plan.properties[statement].reduction)
                    extent = self._estimate_size(statement.extent) if adds_lanes else 1
                    counts.append(extent * self._count_inner_lanes(statement))
        return max(counts)
