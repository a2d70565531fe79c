"""Vectorised softmax: three passes (max, sum of exponentials, scale) over a cache-sized chunk."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.blocks import estimate_extent
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.exponential import compute_log, compute_vector_exp
from tvmbench.tuned.microkernels.lane_reductions import reduce_lanes, reduce_row
from tvmbench.tvm_api.namespaces import tirx

# The rows of a task share the shuffles of `reduce_lanes`, and hide each other's latency.
_MAX_TASK_ROWS = 8
_MAX_TASK_ELEMENTS = 2048
_OPERATIONS_PER_ELEMENT = 16


def build_last_axis_softmax(shape: Sequence[Any], log: bool, processor: Processor) -> Any:
    """Build a softmax, or a log-softmax, over the last axis."""
    *leading, size = shape
    count = leading[-1] if leading else 1
    lanes = min(processor.lanes, code.round_down_to_power_of_two(size))
    static_count = count if isinstance(count, int) else 1
    options = [rows for rows in (1, 2, 4, 8, 16) if static_count % rows == 0 and rows <= lanes]
    default_rows = max(
        rows
        for rows in options
        if rows <= min(_MAX_TASK_ROWS, _MAX_TASK_ELEMENTS // size) or rows == 1
    )
    rows = choose(f"softmax {list(shape)}: rows", default_rows, options)
    x, result = code.declare_buffer("x", shape), code.declare_buffer("result", shape)
    kernel = code.MicroKernel("softmax", [*leading[:-1], count // rows])
    *outer, group = kernel.task_indices
    partial = kernel.allocate_local("partial", [rows, lanes])
    largest, factor = (kernel.allocate_local(name, [rows]) for name in ("largest", "factor"))

    def get_indices(row: Any, column: Any) -> list[Any]:
        return [*outer, group * rows + row, column][-len(shape) :]

    def load_input(row: Any, column: Any) -> Any:
        return code.load(x, get_indices(row, column), lanes)

    def subtract_max(row: Any, column: Any) -> Any:
        return load_input(row, column) - code.broadcast(code.load(largest, [row]), lanes)

    def compute_exp(row: Any, column: Any) -> Any:
        # This pass is compute-bound, so it prefetches for the later passes and the next task.
        kernel.prefetch(x, get_indices(row, column + rows * size))
        kernel.prefetch(result, get_indices(row, column if log else column + rows * size))
        value = kernel.bind(compute_vector_exp(subtract_max(row, column), kernel.bind, processor))
        if not log:
            kernel.store(result, get_indices(row, column), value)
        return value

    def compute_output(row: Any, column: Any) -> Any:
        common = code.broadcast(code.load(factor, [row]), lanes)
        if log:
            return subtract_max(row, column) - common
        return code.load(result, get_indices(row, column), lanes) * common

    def reduce_rows(term: Any, combine: Any, identity: float) -> Any:
        with kernel.emit_loop(rows) as row:
            row_result = reduce_row(
                kernel, size, lanes, functools.partial(term, row), combine, identity
            )
            kernel.store(partial, [row, 0], row_result)
        return reduce_lanes(
            kernel, [code.load(partial, [r, 0], lanes) for r in range(rows)], combine
        )

    kernel.store(largest, [0], reduce_rows(load_input, tirx.max, -math.inf))
    total = reduce_rows(compute_exp, operator.add, 0)
    kernel.store(
        factor, [0], compute_log(total, kernel.bind) if log else code.broadcast(1, rows) / total
    )
    with kernel.emit_loop(rows) as row:
        # The last vector overlaps its predecessor, so load it before the loop below stores.
        last = kernel.bind(compute_output(row, size - lanes))
        if full_vectors := (size - 1) // lanes:
            with kernel.emit_loop(full_vectors) as step:
                kernel.store(
                    result, get_indices(row, step * lanes), compute_output(row, step * lanes)
                )
        kernel.store(result, get_indices(row, size - lanes), last)
    spans = [*((task, 1) for task in outer), (group * rows, rows)] if leading else []
    return kernel.build_function([x], result, spans, _OPERATIONS_PER_ELEMENT * rows * size)


def build_inner_axis_softmax(
    shape: Sequence[int], axis: int, log: bool, processor: Processor
) -> Any:
    """Build a softmax over an axis other than the last, with vectors along the last."""
    size, length = shape[axis], shape[-1]
    lanes = min(processor.lanes, code.round_down_to_power_of_two(length))
    options = [n for n in (1, 2, 4, 8) if n * lanes <= length]
    vectors = choose(
        f"softmax {list(shape)}: vectors", min(processor.registers // 4, options[-1]), options
    )
    width = vectors * lanes
    others = [extent for index, extent in enumerate(shape[:-1]) if index != axis]
    x, result = code.declare_buffer("x", shape), code.declare_buffer("result", shape)
    kernel = code.MicroKernel("softmax", [*others, math.ceil(length / width)])
    *outer, chunk = kernel.task_indices
    # The last chunk overlaps the previous one, so `result` must not hold intermediate values.
    start = tirx.min(chunk * width, code.to_index(length - width))
    # Rows with a power-of-two stride evict each other from the cache, so copy them once.
    cached = kernel.allocate_local("kept", [size, width])
    largest, total = (kernel.allocate_local(name, [width]) for name in ("largest", "total"))
    columns = range(0, width, lanes)

    def get_indices(row: Any, column: int) -> list[Any]:
        return [*outer[:axis], row, *outer[axis:], start + column]

    def load_vector(buffer: Any, *indices: Any) -> Any:
        return code.load(buffer, indices, lanes)

    for column in columns:
        kernel.store(largest, [column], code.broadcast(-math.inf, lanes))
        kernel.store(total, [column], code.broadcast(0, lanes))
    with kernel.emit_loop(size) as row:
        for column in columns:
            value = kernel.bind(load_vector(x, *get_indices(row, column)))
            kernel.store(cached, [row, column], value)
            kernel.store(largest, [column], tirx.max(load_vector(largest, column), value))

    def accumulate_exp(row: Any, column: int) -> None:
        kernel.prefetch(x, get_indices(row, column + width))
        kernel.prefetch(result, get_indices(row, column))
        shifted = kernel.bind(load_vector(cached, row, column) - load_vector(largest, column))
        weight = kernel.bind(compute_vector_exp(shifted, kernel.bind, processor))
        kernel.store(cached, [row, column], shifted if log else weight)
        kernel.store(total, [column], load_vector(total, column) + weight)

    with kernel.emit_loop(size) as row:
        kernel.interleave(functools.partial(accumulate_exp, row), columns)
    sums = (kernel.bind(load_vector(total, column)) for column in columns)
    factors = [
        kernel.bind(compute_log(s, kernel.bind) if log else code.broadcast(1, lanes) / s)
        for s in sums
    ]
    with kernel.emit_loop(size) as row:
        for column, factor in zip(columns, factors, strict=True):
            value = load_vector(cached, row, column)
            kernel.store(
                result, get_indices(row, column), value - factor if log else value * factor
            )
    return kernel.build_function([x], result, [], _OPERATIONS_PER_ELEMENT * size * width)


def build_dynamic_softmax(shape: Sequence[Any], log: bool, processor: Processor) -> Any:
    """Build a softmax over a last axis of symbolic size, on a row copy padded to full vectors."""
    *leading, size = shape
    lanes, steps = processor.lanes, code.divide_up(size, processor.lanes)
    x, result = code.declare_buffer("x", shape), code.declare_buffer("result", shape)
    kernel = code.MicroKernel("softmax", leading or [1])
    row = kernel.task_indices[: len(leading)]
    cached = kernel.allocate_local("kept", [size + lanes])
    partial = kernel.allocate_local("partial", [lanes])

    def copy_row(move: Any) -> None:
        with kernel.emit_loop(size // lanes) as step:
            move(step * lanes, lanes)
        with kernel.emit_loop(size % lanes) as rest:
            move(size // lanes * lanes + rest, 1)

    def reduce_cached(term: Any, combine: Any, identity: float) -> Any:
        kernel.store(partial, [0], code.broadcast(identity, lanes))
        with kernel.emit_loop(steps) as step:
            value = term(step * lanes, code.load(cached, [step * lanes], lanes))
            kernel.store(partial, [0], combine(code.load(partial, [0], lanes), value))
        return reduce_lanes(kernel, [code.load(partial, [0], lanes)], combine)

    def compute_exp(column: Any, value: Any) -> Any:
        shifted = kernel.bind(value - code.broadcast(largest, lanes))
        exponential = kernel.bind(compute_vector_exp(shifted, kernel.bind, processor))
        kernel.store(cached, [column], shifted if log else exponential)
        return exponential

    def store_output(column: Any, count: int) -> None:
        value, common = code.load(cached, [column], count), code.broadcast(factor, count)
        kernel.store(result, [*row, column], value - common if log else value * common)

    kernel.store(cached, [size], code.broadcast(-math.inf, lanes))
    copy_row(
        lambda column, count: kernel.store(cached, [column], code.load(x, [*row, column], count))
    )
    largest = reduce_cached(lambda _, value: value, tirx.max, -math.inf)
    total = reduce_cached(compute_exp, operator.add, 0)
    factor = kernel.bind(compute_log(total, kernel.bind) if log else 1 / total)
    copy_row(store_output)
    spans = [(task, 1) for task in row]
    return kernel.build_function(
        [x], result, spans, _OPERATIONS_PER_ELEMENT * estimate_extent(size)
    )
