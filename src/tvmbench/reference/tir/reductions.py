"""Vectorizes reduction loops, whose iterations depend on each other through an accumulator."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmbench.model import tir
from tvmbench.model.tensor_files import is_float
from tvmbench.reference.tir.dependences import COMBINERS, Reduction, Update
from tvmbench.reference.tir.errors import Dependence
from tvmbench.reference.tir.expressions import Evaluator
from tvmbench.reference.tir.iteration import MAX_LANE_COUNT, IterationSpace, split_range
from tvmbench.reference.tir.lanes import Scope, intersect_masks

MAX_OPERAND_SIZE = 4 * MAX_LANE_COUNT
# A longer float sum is not reassociated: the rounding error of the program's own summation order
# may exceed the tolerance, so the reference must reproduce it.
_MAX_REORDERED_TERM_COUNT = 2**16
# A 16-bit float sum is kept in program order up to this many products; more would be too slow.
_MAX_ORDERED_PRODUCT_COUNT = 2**26
_PRODUCTS_PER_WORK_UNIT = 8


def _sum_products(axes: Sequence[int], *factors: Any) -> Any:
    """Multiply `factors` and sum over `axes`, without storing the products."""
    shape = list(np.broadcast_shapes(*(factor.shape for factor in factors)))
    for axis in axes:
        shape[axis] = 1
    arguments = []
    for factor in factors:
        arguments += [factor.squeeze(), [axis for axis, n in enumerate(factor.shape) if n > 1]]
    output_axes = [axis for axis, size in enumerate(shape) if size > 1]
    return np.asarray(np.einsum(*arguments, output_axes, optimize=True)).reshape(shape)


def _sum_factors(evaluator: Evaluator, factors: list[Any], axes: list[int], dtype: str) -> Any:
    lanes = evaluator.lanes
    summed_shape = tuple(size if axis in axes else 1 for axis, size in enumerate(lanes.shape))
    factors = [np.broadcast_to(x, np.broadcast_shapes(x.shape, summed_shape)) for x in factors]
    term_count, function = math.prod(summed_shape), functools.partial(_sum_products, axes)
    lanes.add_work(lanes.count / _PRODUCTS_PER_WORK_UNIT + 4 * sum(x.size for x in factors))
    if is_float(dtype):
        return evaluator.arithmetic.round_result(function, factors, dtype, term_count)
    widened = [factor.astype(np.float64) for factor in factors]
    if term_count * math.prod(np.abs(factor).max() for factor in widened) < 2**53:
        return function(*widened).astype(np.int64).astype(dtype)
    lanes.add_work(lanes.count * 2)
    return function(*(factor.astype(np.uint64) for factor in factors)).astype(dtype)


def _list_factors(update: Update) -> tuple[tir.Expression, ...]:
    term = update.term
    return term.operands if isinstance(term, tir.Operation) and term.name == "Mul" else (term,)


def run_update(evaluator: Evaluator, update: Update, loop: tir.For, may_reorder: bool) -> None:
    """Run `update` in every lane. `may_reorder` allows a sum to be reassociated."""
    lanes, buffer = evaluator.lanes, update.target.buffer
    address, shape = evaluator.compute_address(update.target), list(lanes.shape)
    varying = np.broadcast_shapes(np.shape(address), np.shape(lanes.mask), (1,) * len(shape))
    axes = [axis for axis, size in enumerate(shape) if size > varying[axis]]
    if may_reorder and axes:
        factors = [evaluator.evaluate(factor) for factor in _list_factors(update)]
        terms, shape = _sum_factors(evaluator, factors, axes, buffer.dtype), list(varying)
    else:
        terms = evaluator.evaluate(update.term)
    if update.combiner in ("Min", "Max") and is_float(buffer.dtype):
        initial = evaluator.memory.load(buffer, address)
        if lanes.is_executed(np.isnan(terms)) or lanes.is_executed(np.isnan(initial)):
            raise Dependence(loop)  # with a NaN, the result depends on the order
    evaluator.memory.accumulate(buffer, address, COMBINERS[update.combiner], terms, shape)


class ReductionRun:
    """One execution of `reduction`, whose loops have the iteration `spaces`."""

    def __init__(
        self, evaluator: Evaluator, reduction: Reduction, spaces: Sequence[IterationSpace]
    ) -> None:
        self._evaluator, self._lanes, self._reduction = evaluator, evaluator.lanes, reduction
        self._reduced = [space for space in spaces if space.loop in reduction.reduced]
        self._spatial = [space for space in spaces if space.loop not in reduction.reduced]
        self._term_count = math.prod(space.max_trip_count for space in self._reduced)
        self.lane_count = self._lanes.count * math.prod(s.max_trip_count for s in self._spatial)
        """The number of lanes without the reduced loops."""
        self._may_reorder = self._can_reorder()

    def _can_reorder(self) -> bool:
        update = self._reduction.update
        dtype = update.target.buffer.dtype
        if update.combiner != "Add":
            return False
        if self._evaluator.arithmetic.jitter or not is_float(dtype):
            return True
        if len(_list_factors(update)) == 1 or self._term_count > _MAX_REORDERED_TERM_COUNT:
            return False
        is_narrow = np.dtype(dtype).itemsize <= 2
        return not is_narrow or self.lane_count * self._term_count > _MAX_ORDERED_PRODUCT_COUNT

    def run(self, run_statement: Callable[[tir.Statement], None]) -> None:
        """Run the reduction. `run_statement` is called to execute its initialisation."""
        evaluator, lanes, reduction = self._evaluator, self._lanes, self._reduction
        if not (self.lane_count and self._term_count):
            return
        # An initialisation and the updates may be interleaved only for distinct elements.
        tracked = frozenset([reduction.update.target.buffer.owner] if reduction.init else [])
        is_active = True
        for space in self._spatial:
            is_active &= space.enter_chunk(evaluator, range(space.max_trip_count))
            lanes.scopes.append(
                Scope(reduction.loops[0], space.get_iteration_numbers(evaluator), tracked)
            )
        mask = lanes.mask
        if is_active:
            if reduction.init and self._enter_chunk([range(1)] * len(self._reduced)):
                run_statement(reduction.init)
            lanes.mask = mask
            self._run_chunk([range(space.max_trip_count) for space in self._reduced])
        for space in (*self._spatial, *self._reduced):
            lanes.shape[space.axis] = 1
        for _ in self._spatial:
            lanes.close_scope()

    def _enter_chunk(self, ranges: Sequence[range]) -> bool:
        evaluator, pairs = self._evaluator, zip(self._reduced, ranges, strict=True)
        is_active = [space.enter_chunk(evaluator, numbers) for space, numbers in pairs]
        conditions = map(evaluator.evaluate, self._reduction.guards)
        return all(is_active) and all(map(evaluator.apply_condition, conditions))

    @functools.cached_property
    def _operand_axes(self) -> list[set[int]]:
        """The axes of each of the largest arrays that a chunk needs."""
        reduction, lanes = self._reduction, self._lanes
        outer_axes = {axis for axis, size in enumerate(lanes.shape) if size > 1}
        reduced_axes = {space.loop.variable: space.axis for space in self._reduced}
        outer_axes -= set(reduced_axes.values())
        guards_vary = tir.find_variables(*reduction.guards) & reduced_axes.keys()
        is_rectangular = all(isinstance(space.trip_counts, int) for space in self._reduced)
        has_uniform_starts = not any(np.ndim(s.start) or np.ndim(s.step) for s in self._reduced)
        if guards_vary or not (self._may_reorder and is_rectangular and has_uniform_starts):
            return [outer_axes | set(reduced_axes.values())]

        def find_axes(factor: tir.Expression) -> set[int]:
            variables = tir.find_variables(factor) - reduced_axes.keys()
            arrays: list[Any] = [lanes.values.get(variable) for variable in variables]
            storages = self._evaluator.memory.storages
            arrays += (storages[x.buffer.owner].lane_offsets for x in tir.find_accesses(factor))
            axes = {axis for x in arrays for axis, size in enumerate(np.shape(x)) if size > 1}
            return axes | set(reduced_axes.values())

        return list(map(find_axes, _list_factors(reduction.update)))

    def _run_chunk(self, ranges: list[range]) -> None:
        lanes, sizes = self._lanes, list(self._lanes.shape)
        for space, numbers in zip(self._reduced, ranges, strict=True):
            sizes[space.axis] = len(numbers)
        size = max(math.prod(sizes[axis] for axis in axes) for axes in self._operand_axes)
        level = next((level for level, numbers in enumerate(ranges) if len(numbers) > 1), None)
        if size > MAX_OPERAND_SIZE and level is not None:
            chunk_size = max(len(ranges[level]) * MAX_OPERAND_SIZE // size, 1)
            chunks = split_range(ranges[level], chunk_size)
            for numbers in lanes.iter_with_work_estimate(
                chunks, -(-len(ranges[level]) // chunk_size)
            ):
                self._run_chunk([*ranges[:level], numbers, *ranges[level + 1 :]])
            return
        mask, head = lanes.mask, self._reduction.loops[0]
        if self._enter_chunk(ranges):
            self._check_init_order(ranges)
            run_update(self._evaluator, self._reduction.update, head, self._may_reorder)
        lanes.mask = mask

    def _check_init_order(self, ranges: Sequence[range]) -> None:
        """Raise `Dependence` if the initialisation runs in any iteration but the first."""
        if not (init := self._reduction.init):
            return
        is_after_first: Any = np.False_
        for space, numbers in zip(self._reduced, ranges, strict=True):
            flags = np.arange(numbers.start, numbers.stop) > 0
            is_after_first = is_after_first | self._lanes.align_to_axis(flags, space.axis)
        condition = self._evaluator.evaluate(init.condition)
        if self._lanes.is_executed(intersect_masks(condition, is_after_first)):
            raise Dependence(self._reduction.loops[0])
