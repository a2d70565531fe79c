"""The TIR interpreter's buffers, with checks of bounds, initialisation and dependences.

A lane is one of the loop iterations or vector elements that are evaluated at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tvmbench.model import tir
from tvmbench.model.case import MAX_TENSOR_BYTES
from tvmbench.reference.operators.table import Array
from tvmbench.reference.tir.errors import (
    Dependence,
    NotEvaluable,
    UndefinedBehavior,
    UnwrittenResult,
)
from tvmbench.reference.tir.lanes import NODE_COST, Lanes, Scope, has_any


class Layout(NamedTuple):
    """A buffer's evaluated geometry. Each entry is an `int`, or an int64 array over the lanes."""

    shape: Sequence[Any]
    strides: Sequence[Any]
    offset: Any


class _Shadow:
    """The first and the last iteration of a scope that accessed each element of a storage.

    Iteration numbers are stored with an offset that increases with each scope, so the arrays need
    no clearing between scopes.
    """

    def __init__(self, size: int) -> None:
        self._last, self._first_from_end, self._write_marks = np.zeros((3, size), np.int64)
        self._scope: Scope | None = None
        self._base = self._end = 0

    def record_access(
        self, scope: Scope, addresses: Array, iterations: Array, is_write: bool
    ) -> bool:
        """Record an access. Return whether it creates a dependence between two iterations."""
        if scope is not self._scope:
            self._scope, self._base = scope, self._end
            self._end += scope.iterations.size + 1
        np.maximum.at(self._last, addresses, self._base + iterations)
        np.maximum.at(self._first_from_end, addresses, self._end - iterations)
        is_shared = (
            self._last[addresses] + self._first_from_end[addresses] != self._base + self._end
        )
        if is_write:
            self._write_marks[addresses] = self._end
        return bool((self._write_marks[addresses[is_shared]] == self._end).any())


@dataclass
class Storage:
    """The memory of one buffer. If it was allocated in a loop, each lane has `size` elements."""

    data: Array
    is_written: Array | None
    """None if every element is initialised."""
    layout: Layout
    size: int
    scope_count: int = 0
    """The number of scopes that enclose the allocation. Their iterations have separate copies."""
    lane_offsets: Any = None
    is_parameter: bool = False
    private_to: tir.For | None = None
    """The loop for which the buffer is speculatively privatized, with one copy per iteration."""
    shadows: dict[int, _Shadow] = field(default_factory=dict)
    """The access records of each scope that tracks the buffer, by nesting level."""


def to_index(value: Any) -> Any:
    return value.astype(np.int64, copy=False) if value.ndim else int(value)


def compute_row_major_strides(shape: Sequence[Any]) -> list[Any]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Memory:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.storages: dict[tir.Buffer, Storage] = {}

    def allocate(self, buffer: tir.Buffer, layout: Layout) -> Storage:
        """Give each lane its own uninitialised copy of `buffer`."""
        lanes, pairs = self._lanes, zip(layout.shape, layout.strides, strict=True)
        last_index = layout.offset + sum((extent - 1) * stride for extent, stride in pairs)
        size = max(int(np.max(last_index)) + 1, 1) * buffer.lane_count
        if (total := size * lanes.count) * np.dtype(buffer.dtype).itemsize > MAX_TENSOR_BYTES:
            raise NotEvaluable(f"{buffer.name} needs {total:,} elements")
        lanes.add_work(NODE_COST * 8 + total)
        storage = Storage(np.zeros(total, buffer.dtype), np.zeros(total, bool), layout, size)
        storage.scope_count = len(lanes.scopes)
        if lanes.count > 1:
            storage.lane_offsets = np.arange(0, total, size).reshape(lanes.shape)
        self.storages[buffer] = storage
        return storage

    def check_index(self, index: Any, extent: Any, name: str) -> Any:
        """Return `index`, with 0 in the lanes in which it is outside `range(extent)`."""
        is_outside = (index < 0) | (index >= extent)
        if is_outside is False or not has_any(is_outside := np.asarray(is_outside)):
            return index
        if self._lanes.is_executed(is_outside):
            flags, indices, extents = self._lanes.select_active((), is_outside, index, extent)
            first = flags.argmax()
            message = f"it uses the index {indices[first]} on an axis of {name} of size"
            self._lanes.report_error(UndefinedBehavior(f"{message} {extents[first]}"))
        return to_index(np.where(is_outside, 0, index))

    def compute_address(self, buffer: tir.Buffer, layout: Layout, indices: Sequence[Any]) -> Any:
        """Return the flat index into the storage's `data` that `indices` address."""
        storage, address = self.storages[buffer.owner], layout.offset
        for index, extent, stride in zip(indices, layout.shape, layout.strides, strict=True):
            address = address + self.check_index(to_index(index), extent, buffer.name) * stride
        if buffer.lane_count > 1:
            if np.shape(address)[-1:] > (1,):
                raise NotEvaluable(f"it has a vector index into the vectors of {buffer.name}")
            lane_indices = self._lanes.align_to_axis(np.arange(buffer.lane_count), -1)
            address = address * buffer.lane_count + lane_indices
        if buffer.aliased or buffer.strides:
            address = self.check_index(address, storage.size, f"the memory of {buffer.name}")
        is_scalar = isinstance(address, int)
        self._lanes.add_work(NODE_COST if is_scalar else 8 * NODE_COST + 3 * address.size)
        return address if storage.lane_offsets is None else address + storage.lane_offsets

    def _get_data(self, buffer: tir.Buffer) -> Array:
        data = self.storages[buffer.owner].data
        if not buffer.aliased:
            return data
        if np.dtype(buffer.dtype).itemsize != data.itemsize:
            raise NotEvaluable(f"{buffer.name} views {data.dtype} elements as {buffer.dtype}")
        return data.view(buffer.dtype)

    def _track_access(self, owner: tir.Buffer, address: Any, is_write: bool) -> None:
        storage = self.storages[owner]
        for level, scope in enumerate(self._lanes.scopes[storage.scope_count :]):
            if owner in scope.tracked:
                if level not in storage.shadows:
                    self._lanes.add_work(storage.data.size * 4)
                    storage.shadows[level] = _Shadow(storage.data.size)
                addresses, iterations = self._lanes.select_active((), address, scope.iterations)
                self._lanes.add_work(NODE_COST * 12 + addresses.size * 24)
                if storage.shadows[level].record_access(scope, addresses, iterations, is_write):
                    raise Dependence(scope.loop, owner)

    def _check_initialised(self, buffer: tir.Buffer, address: Any) -> None:
        storage = self.storages[buffer.owner]
        if storage.is_written is not None and self._lanes.is_used(~storage.is_written[address]):
            kind = UnwrittenResult if storage.is_parameter else UndefinedBehavior
            error = kind(f"it reads an element of {buffer.name} that it has not written")
            loop = storage.private_to
            self._lanes.report_error(Dependence(loop) if loop else error)

    def load(self, buffer: tir.Buffer, address: Any) -> Any:
        self._track_access(buffer.owner, address, is_write=False)
        self._check_initialised(buffer, address)
        return self._get_data(buffer)[address]

    def store(self, buffer: tir.Buffer, address: Any, value: Any) -> None:
        self._track_access(buffer.owner, address, is_write=True)
        if self._lanes.mask is not None or value.ndim:
            address, value = self._lanes.select_active((), address, value)
        self._get_data(buffer)[address] = value
        if (is_written := self.storages[buffer.owner].is_written) is not None:
            is_written[address] = True

    def accumulate(
        self, buffer: tir.Buffer, address: Any, combiner: np.ufunc, terms: Any, shape: Any
    ) -> None:
        """Combine the `terms` of the lanes in `shape` into their elements, in iteration order."""
        self._track_access(buffer.owner, address, is_write=True)
        self._check_initialised(buffer, address)
        addresses, terms = self._lanes.select_active(shape, address, terms)
        self._lanes.add_work(addresses.size * (3 if terms.itemsize > 2 else 20))
        combiner.at(self._get_data(buffer), addresses, terms)
