"""Maps two programs' buffers to the same physical pages, so that both have equal cache conflicts.

A buffer's physical pages determine its cache sets, which changes a kernel's time by up to 10%.
"""

import ctypes
import functools
import itertools
import mmap
import os
import platform
import random
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.ctypeslib
import numpy.typing as npt

from tvmbench.tvm_api import compat
from tvmbench.tvm_api.runtime import ALIGNMENT, LIBC, as_array

# Larger buffers exceed every cache, so their placement does not matter.
MAX_SHARED_BUFFER_BYTES = 2**25
_SLOT_BYTES = 2 * MAX_SHARED_BUFFER_BYTES
_MAX_SCRATCH_SLOTS = 2**16
_OBJECT_HEADER = 24  # bytes before the DLTensor, in the ABI of TVM's FFI
_PERIOD = 2**30
# Too large to fit between two mapped libraries, where `seed` could not affect the stack's address.
_STACK_BYTES = 2**27
_FAR_ADDRESS = 2**37
_M_MMAP_THRESHOLD = -3
_MAP_FIXED = 0x10
_CPU, _MAX_WORKSPACES = 1, 32


def run_on_new_heap(function: Callable[[], None], seed: int) -> None:
    """Call `function` on a new thread, for which glibc creates an unfragmented heap.

    `seed` determines the low address bits of the heap and the stack, which index some CPU caches.
    """
    if platform.libc_ver()[0] == "glibc":
        LIBC.mallopt(_M_MMAP_THRESHOLD, MAX_SHARED_BUFFER_BYTES)
        # Linux maps top-down, so the heap and the stack land directly below this reservation.
        start = _map_memory(0, 2 * _PERIOD, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        target_offset = random.Random(seed).randrange(0, _PERIOD, mmap.PAGESIZE)
        LIBC.munmap(ctypes.c_void_p(start), ctypes.c_size_t((target_offset - start) % _PERIOD))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def map_random_padding() -> list[mmap.mmap]:
    """Map a random amount of memory, to randomize the address of code that is loaded afterwards."""
    rng = random.SystemRandom()
    return [mmap.mmap(-1, rng.randint(1, 8) * mmap.PAGESIZE) for _ in range(rng.randint(32, 96))]


shift_addresses = functools.cache(map_random_padding)
"""Map permanent random padding, once per process."""


def _map_memory(address: int, length: int, access: int, flags: int, file: int, offset: int) -> int:
    """Call libc's mmap, which unlike Python's accepts an address."""
    LIBC.mmap.restype = ctypes.c_ssize_t
    region = ctypes.c_void_p(address), ctypes.c_size_t(length)
    mapped: int = LIBC.mmap(*region, access, flags, file, ctypes.c_long(offset))
    if mapped == -1:
        raise OSError(ctypes.get_errno(), f"mmap of {length} bytes at {address:#x} failed")
    return mapped


def iter_workspaces() -> Iterator[tuple[int, int]]:
    """Yield the address and size of each buffer in this thread's TVM workspace pool."""
    runtime = compat.get_loaded_libraries()["tvm_runtime"]
    runtime.TVMBackendAllocWorkspace.restype = ctypes.c_void_p
    LIBC.malloc_usable_size.restype = ctypes.c_size_t
    allocate = runtime.TVMBackendAllocWorkspace
    addresses = [allocate(_CPU, 0, ctypes.c_uint64(1), 1, 8) for _ in range(_MAX_WORKSPACES)]
    for address in addresses:
        yield address, LIBC.malloc_usable_size(ctypes.c_void_p(address))
    for address in reversed(addresses):
        runtime.TVMBackendFreeWorkspace(_CPU, 0, ctypes.c_void_p(address))


def _get_byte_view(address: int, size: int) -> npt.NDArray[np.uint8]:
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (size,))


def set_data_pointer(tensor: Any, copy: npt.NDArray[Any]) -> None:
    """Point `tensor`, which the program owns, at the memory of `copy`."""
    data = ctypes.c_void_p.from_address(tensor.__chandle__() + _OBJECT_HEADER)
    if data.value != as_array(tensor).ctypes.data:
        raise RuntimeError("TVM's tensor object does not begin with its data pointer")
    data.value = copy.ctypes.data


class SharedPages:
    """Allocates pages of an in-memory file, identically in every process with the same `seed`."""

    def __init__(self, path: str, seed: int) -> None:
        self._file, self._seed = os.open(path, os.O_RDWR), seed
        self._scratch_slots = itertools.count()

    def copy_array(self, data: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """Return a copy of `data` that must not be written. Equal data gets the same pages."""
        checksum = zlib.crc32(data.reshape(-1).view(np.uint8).data)
        rng = random.Random(self._seed ^ checksum)
        address = _FAR_ADDRESS + rng.randrange(0, 64 * _PERIOD, mmap.PAGESIZE)
        offset = rng.randrange(0, mmap.PAGESIZE, ALIGNMENT)
        start = self._map(address, offset + data.nbytes + 1, _MAX_SCRATCH_SLOTS + checksum)
        copy = _get_byte_view(start + offset, data.nbytes).view(data.dtype).reshape(data.shape)
        copy[...] = data
        return copy

    def map_over_buffer(self, address: int, size: int) -> None:
        """Replace the complete pages of a scratch buffer with shared pages, discarding its data."""
        if 4 * mmap.PAGESIZE <= size <= MAX_SHARED_BUFFER_BYTES:
            start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
            length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
            self._map(start, length, next(self._scratch_slots), _MAP_FIXED)

    def _map(self, address: int, length: int, slot: int, flags: int = 0) -> int:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        flags |= mmap.MAP_SHARED | mmap.MAP_POPULATE
        return _map_memory(address, length, access, flags, self._file, slot * _SLOT_BYTES)
