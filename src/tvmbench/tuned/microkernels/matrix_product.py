"""A matrix product of any sizes, one panel of columns at a time, with a tile in registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.panel_product import PanelProduct, count_panel_columns

# The results of this many rows stay in cache for the epilogue.
_ROWS_PER_TASK = 96
_MIN_OUTER_BLOCKS = 8


@dataclass(frozen=True)
class Operand:
    """A buffer that is read as if it had been permuted by `axes`."""

    buffer: Any
    shape: Sequence[Any]
    axes: Sequence[int]

    def load(self, indices: Sequence[Any], lanes: int = 1) -> Any:
        """Load at `indices`, right-aligned with the permuted axes. An axis of size 1 broadcasts."""
        index_by_axis = dict(zip(reversed(self.axes), reversed(indices), strict=False))
        buffer_indices = [
            0 if code.is_static_equal(size, 1) else index_by_axis[axis]
            for axis, size in enumerate(self.shape)
        ]
        return code.load(self.buffer, buffer_indices, lanes)

    @property
    def depth(self) -> Any:
        return self.shape[self.axes[-1]]


class _Task:
    """The product of one block of rows and one panel of columns."""

    def __init__(self, a: Operand, shape: Sequence[Any], width: int, row_axis: int) -> None:
        self._a, self._result = a, code.declare_buffer("result", shape)
        *leading, columns = shape
        blocks = code.divide_up(leading.pop(row_axis), _ROWS_PER_TASK)
        # With `_MIN_OUTER_BLOCKS` or more row blocks, the block loop encloses the panel loop, so
        # each block is read once. With fewer, that would let a partial block unbalance the threads.
        step = -1 if isinstance(blocks, int) and blocks >= _MIN_OUTER_BLOCKS else 1
        tasks = [*leading, *[code.divide_up(columns, width), blocks][::step]]
        self._kernel = kernel = code.MicroKernel("product", tasks)
        self._indices, (self.panel, block) = (
            kernel.task_indices[:-2],
            kernel.task_indices[-2:][::step],
        )
        self._indices.insert(row_axis, block)
        is_single_block = code.is_static_equal(blocks, 1)
        first, left = 0 if is_single_block else block * _ROWS_PER_TASK, self.panel * width

        def get_indices(row: Any, last: Any) -> list[Any]:
            return [*self._indices[:row_axis], first + row, *self._indices[row_axis + 1 :], last]

        self.product = PanelProduct(
            kernel,
            code.compute_min(shape[row_axis] - first, _ROWS_PER_TASK),
            width,
            count_panel_columns(self.panel, width, columns),
            [a.depth],
            lambda row, term: a.load(get_indices(row, *term)),
            lambda row, column, value: kernel.store(
                self._result, get_indices(row, left + column), value
            ),
        )
        self._spans = [*((task, 1) for task in self._indices), (left, width)]
        self._spans[row_axis] = first, shape[row_axis] if is_single_block else _ROWS_PER_TASK

    def pack_panel(self, b: Operand) -> Any:
        """Copy the task's panel of `b` to a zero-padded local buffer, and return that buffer."""
        kernel, depth = self._kernel, self._a.depth
        width, columns = self.product.width, self.product.columns
        lanes, is_contiguous = Processor.get_current().lanes, b.axes[-1] == len(b.axes) - 1
        panel = kernel.allocate_local("panel", [1, depth, width])

        def copy(k: Any, column: Any, count: int) -> None:
            value = b.load([*self._indices[:-1], k, self.panel * width + column], count)
            kernel.store(panel, [0, k, column], value)

        with kernel.emit_if(is_contiguous and columns >= width), kernel.emit_loop(depth) as k:
            for column in range(0, width, lanes):
                copy(k, column, lanes)
        with kernel.emit_if(columns < width), kernel.emit_loop(depth) as k:
            kernel.store(panel, [0, k, 0], code.broadcast(0, width))
        needs_scalar_copy = not is_contiguous or columns < width
        with kernel.emit_if(needs_scalar_copy), kernel.emit_loops([columns, depth]) as (column, k):
            copy(k, column, 1)
        return panel

    def build_function(self, b: Any) -> Any:
        return self._kernel.build_function(
            [self._a.buffer, b], self._result, self._spans, self.product.work
        )


def build_prepacked_matmul(a: Operand, panels: Sequence[int], shape: Sequence[Any]) -> Any:
    """Build a product with weights of shape `panels`: [panel, depth, column]."""
    row_axis = max(range(len(shape) - 1), key=lambda axis: (code.estimate_size(shape[axis]), axis))
    task, weights = _Task(a, shape, panels[-1], row_axis), code.declare_buffer("panels", panels)
    task.product.emit(weights, task.panel)
    return task.build_function(weights)


def build_packing_matmul(a: Operand, b: Operand, shape: Sequence[Any]) -> Any:
    """Build a product, optionally batched, in which each task packs its panel of `b`."""
    lanes = Processor.get_current().lanes
    task = _Task(
        a, shape, lanes if code.estimate_size(shape[-1]) <= lanes else 2 * lanes, len(shape) - 2
    )
    task.product.emit(task.pack_panel(b), 0)
    return task.build_function(b.buffer)


def build_winograd_product(tiles: Sequence[int], panels: Sequence[int]) -> Any:
    """Build Winograd's products: one for each position in a tile, with the tiles as its rows."""
    (rows, span, _, depth), (count, _, width) = tiles, panels
    a, weights = code.declare_buffer("tiles", tiles), code.declare_buffer("panels", panels)
    result = code.declare_buffer("result", [rows, span, span, count // span**2, width])
    kernel = code.MicroKernel("product", [span, span, count // span**2])
    i, j, panel = kernel.task_indices
    product = PanelProduct(
        kernel,
        rows,
        width,
        width,
        [depth],
        lambda row, term: code.load(a, [row, i, j, *term]),
        lambda row, column, value: kernel.store(result, [row, i, j, panel, column], value),
    )
    product.emit(weights, (i * span + j) * (count // span**2) + panel)
    return kernel.build_function([a, weights], result, [], product.work)
