"""Starts TVM's thread pool, and converts between TVM tensors and NumPy arrays."""

import ctypes
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import tvm_ffi

from tvmbench.model.case import NARROW_FLOATS
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import Memory
from tvmbench.model.tensor_files import PACKED_SUFFIX, load_array, save_array
from tvmbench.tvm_api import core

LIBC = ctypes.CDLL(None, use_errno=True)
ALIGNMENT = 64
"""The alignment in bytes that TVM's kernels assume for their arguments."""
ANY_CORES_MODE = 1
"""The affinity mode in which the thread pool starts exactly the requested thread count."""


def start_threads(count: int, **settings: str) -> None:
    """Start the pool with `count` threads and the environment variables `settings`.

    The pool reads its settings once, so call this before the process first uses it.
    """
    os.environ.update(TVM_NUM_THREADS=str(count), TVM_BIND_THREADS="0", **settings)
    # By default, the pool uses only the cores with the highest maximum frequency.
    core.get_global_func("runtime.config_threadpool")(ANY_CORES_MODE, count)
    if (started_count := core.get_global_func("runtime.NumThreads")()) != count:
        raise WorkerFailure(f"asked TVM for {count} threads and got {started_count}", by_tvm=False)


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__")


def as_array(tensor: Any) -> npt.NDArray[Any]:
    """Return a NumPy view of `tensor`. NumPy has no int4, so int4 data is viewed as uint8."""
    if str(tensor.dtype) == "int4":
        tensor = tensor._create_view([(math.prod(tensor.shape) + 1) // 2], "uint8")
    if (dtype := str(tensor.dtype)) in NARROW_FLOATS:  # unsupported by NumPy's DLPack import
        bits = tensor._create_view(tensor.shape, f"uint{np.dtype(dtype).itemsize * 8}")
        return np.from_dlpack(bits).view(dtype)
    return np.from_dlpack(tensor)


def describe_memory(tensor: Any) -> Memory:
    array = as_array(tensor)
    return Memory(array.ctypes.data, tuple(tensor.shape), str(tensor.dtype), array.nbytes)


def as_tensor(array: npt.NDArray[Any]) -> Any:
    """Return a TVM tensor that shares the memory of `array`."""
    if array.dtype.name in NARROW_FLOATS:
        bits = core.from_dlpack(array.view(f"u{array.itemsize}"))
        return bits._create_view(array.shape, array.dtype.name)
    return core.from_dlpack(array)


def load_tensor(path: str, device: Any = None) -> Any:
    """Load a .npy file as a TVM tensor, packing int4 values two to a byte."""
    data = load_array(path)
    if not path.endswith(PACKED_SUFFIX):
        return core.make_tensor(data, device or core.get_cpu())
    nibbles = np.pad(data.reshape(-1).view(np.uint8), (0, data.size % 2)) & 15
    packed = nibbles[::2] << 4 | nibbles[1::2]
    return core.make_tensor(packed, device or core.get_cpu())._create_view(data.shape, "int4")


def save_outputs(arrays: Sequence[npt.NDArray[Any]], directory: str) -> tuple[str, ...]:
    return tuple(save_array(Path(directory, f"output{n}"), array) for n, array in enumerate(arrays))


def flatten_outputs(value: Any) -> Iterator[Any]:
    """Yield the tensors in `value`, a possibly nested tuple. Shapes and numbers become tensors."""
    if is_tensor(value):
        yield value
    elif isinstance(value, tvm_ffi.Shape):
        yield core.make_tensor(np.array(value, np.int64))
    elif isinstance(value, int | float):
        yield core.make_tensor(np.array(value))
    elif value is not None:
        for item in value:
            yield from flatten_outputs(item)
