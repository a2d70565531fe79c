"""Guard pages and poisoned memory, which expose out-of-bounds accesses and unwritten outputs."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmbench.model.messages import POISON
from tvmbench.tvm_api.runtime import ALIGNMENT, LIBC, as_array, as_tensor, is_tensor

# A guard uses only address space, and is large enough to catch an index that is off by a channel.
_GUARD_BYTES = 64 * 2**20
_MARGIN_BYTE = POISON ^ 0xFF
ALLOC_TENSOR = "vm.builtin.alloc_tensor"


class GuardedBuffer:
    """A copy of a tensor between two guard regions.

    The copy ends as close to the upper region as `ALIGNMENT` allows.
    """

    def __init__(self, tensor: Any, guarded: bool) -> None:
        source = as_array(tensor)
        capacity = -(-source.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        mapping = np.frombuffer(
            mmap.mmap(-1, capacity + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8
        )
        accessible = mapping[_GUARD_BYTES : _GUARD_BYTES + capacity]
        start = (capacity - source.nbytes) // ALIGNMENT * ALIGNMENT
        self._margins = accessible[:start], accessible[start + source.nbytes :]
        for margin in self._margins:
            margin.fill(_MARGIN_BYTE)
        self.array = np.ndarray(source.shape, source.dtype, mapping, _GUARD_BYTES + start)
        self.array[...] = source
        self.tensor = as_tensor(self.array)
        if str(tensor.dtype) == "int4":
            self.tensor = self.tensor._create_view(tensor.shape, "int4")
        for offset in (0, _GUARD_BYTES + capacity) if guarded else ():
            if LIBC.mprotect(ctypes.c_void_p(mapping.ctypes.data + offset), _GUARD_BYTES, 0):
                raise OSError(ctypes.get_errno(), "mprotect failed on a guard page")

    def find_overrun(self) -> str | None:
        """Return the side on which the unprotected margin was overwritten, or None."""
        for side, margin in zip(("before the start", "past the end"), self._margins, strict=True):
            if (margin != _MARGIN_BYTE).any():
                return side
        return None


def copy_arguments(
    arguments: Sequence[Any], guarded: bool
) -> tuple[list[Any], dict[int, GuardedBuffer]]:
    """Return a kernel's `arguments` with its tensors replaced by copies, and the copies by index.

    Empty tensors are not copied, because NumPy would give them strides that TVM rejects.
    """
    copies = {
        index: GuardedBuffer(value, guarded)
        for index, value in enumerate(arguments)
        if is_tensor(value) and as_array(value).size
    }
    return [copies[i].tensor if i in copies else value for i, value in enumerate(arguments)], copies


def poison_tensor(tensor: Any) -> None:
    array = as_array(tensor)
    ctypes.memset(array.ctypes.data, POISON, array.nbytes)
