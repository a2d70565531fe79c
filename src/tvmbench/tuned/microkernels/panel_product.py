"""The inner loops of matrix products and convolutions: rows times a panel of columns.

A panel is a group of adjacent columns of the right operand that is stored contiguously.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvmbench.tuned.core.processor import FLOAT_BYTES, L2_CACHE_BYTES, Processor
from tvmbench.tuned.microkernels import code

_MAX_TILE_ROWS = 12
_CACHE_LINE_FLOATS = 16


@dataclass(frozen=True)
class PanelProduct:
    """Emits one task's product, one register tile of rows at a time. Sizes may be symbolic."""

    kernel: code.CodeBuilder
    rows: Any
    width: int
    columns: Any
    """The number of the panel's `width` columns that are not padding."""
    depth: Sequence[Any]
    """The extents of the reduction loops."""
    load_scalar: Callable[[Any, Sequence[Any]], Any]
    """Loads the left operand's element, given a row and the indices of the `depth` loops."""
    store: Callable[[Any, Any, Any], None]
    """Stores a result, given its row, its column and its value."""

    @functools.cached_property
    def _lanes(self) -> int:
        return min(Processor.get_current().lanes, self.width)

    @property
    def _vectors(self) -> range:
        return range(0, self.width, self._lanes)

    @functools.cached_property
    def _height(self) -> int:
        count = len(self._vectors)
        return min((Processor.get_current().registers - count - 1) // count, _MAX_TILE_ROWS)

    @property
    def work(self) -> int:
        return math.prod(map(code.estimate_size, [self.rows, self.width, *self.depth]))

    def _iter_tiles(self) -> Iterator[tuple[Any, int]]:
        """Yield each tile's first row and height, inside a loop over the tiles of that height."""
        first_row, rows = 0, self.rows
        if isinstance(rows, int):
            count = code.divide_up(rows, self._height)
            runs = [(rows // count + 1, rows % count), (rows // count, count - rows % count)]
        else:
            runs = [(self._height, rows // self._height)]
            lower = (height for height in (8, 4, 2, 1) if height < self._height)
            runs += [(height, rows % self._height // height % 2) for height in lower]
        for height, count in runs:
            if not code.is_static_equal(count, 0):
                with self.kernel.emit_loop(count) as tile:
                    yield first_row + tile * height, height
                first_row += count * height

    def emit(self, panels: Any, panel: Any) -> None:
        """Emit the product with `panels[panel]`. The buffer `panels` is [panel, term, column]."""
        kernel, lanes = self.kernel, self._lanes
        for top, height in self._iter_tiles():
            # One buffer per row: TVM puts only small buffers on the stack, where LLVM can promote
            # them to registers.
            totals = [kernel.allocate_local("totals", [self.width]) for _ in range(height)]
            for total in totals:
                for column in self._vectors:
                    kernel.store(total, [column], code.broadcast(0, lanes))
            prefetch = self._make_prefetcher(panels, panel, top, height)
            with kernel.emit_loops(self.depth) as indices:
                term = 0
                for index, extent in zip(indices, self.depth, strict=True):
                    term = term * extent + index
                prefetch(term)
                vectors = [
                    kernel.bind(code.load(panels, [panel, term, c], lanes)) for c in self._vectors
                ]
                for row, total in enumerate(totals):
                    factor = kernel.bind(
                        code.broadcast(self.load_scalar(top + row, indices), lanes)
                    )
                    for column, vector in zip(self._vectors, vectors, strict=True):
                        partial_sum = code.load(total, [column], lanes)
                        kernel.store(
                            total, [column], code.multiply_add(factor, vector, partial_sum)
                        )
            self._store_tile(totals, top)

    def _make_prefetcher(
        self, panels: Any, panel: Any, top: Any, height: int
    ) -> Callable[[Any], None]:
        """Return a function that prefetches this tile's part of the next panel, if needed."""
        count, terms, _ = panels.shape
        if (
            int(count) == 1
            or FLOAT_BYTES * int(count) * int(terms) * self.width <= L2_CACHE_BYTES // 8
        ):
            return lambda _: None
        start = self.kernel.bind(top * terms * self.width // self.rows)
        prefetch_count = code.divide_up(height * self.width, code.estimate_size(self.rows))
        step = self.kernel.bind(code.to_index(code.divide_up(height * self.width, self.rows)))

        def prefetch(term: Any) -> None:
            for line in range(0, prefetch_count, _CACHE_LINE_FLOATS):
                indices = [panel + 1, 0, start + term * step + line]
                self.kernel.prefetch(panels, indices, nearest=False)

        return prefetch

    def _store_tile(self, totals: Sequence[Any], top: Any) -> None:
        kernel = self.kernel
        cells = {
            (row, column): code.load(total, [column], self._lanes)
            for row, total in enumerate(totals)
            for column in self._vectors
        }
        with kernel.emit_if(self.columns >= self.width):
            for (row, column), value in cells.items():
                self.store(top + row, column, value)
        with kernel.emit_if(self.columns < self.width):
            staging = kernel.allocate_local("kept", [len(totals), self.width])
            for position, value in cells.items():
                kernel.store(staging, position, value)
            with kernel.emit_loops([len(totals), self.columns]) as (row, column):
                self.store(top + row, column, code.load(staging, [row, column]))


def count_panel_columns(panel: Any, width: int, total: Any) -> Any:
    """Return how many of the `total` columns are in `panel`."""
    is_divisible = isinstance(total, int) and total % width == 0
    return width if is_divisible else code.compute_min(total - panel * width, width)
