"""Limits the reference's memory, so that allocating an oversized tensor fails immediately."""

import contextlib
import math
import resource
from collections.abc import Callable, Generator

import psutil

from tvmbench.model.case import MAX_TENSOR_BYTES

TOO_LARGE_MESSAGE = f"its result is larger than the limit of {MAX_TENSOR_BYTES >> 30} GiB"
# An upper bound on the ratio of temporary memory to input size, as in a typical convolution.
_TEMPORARY_SIZE_FACTOR = 64


class OutOfMemory(MemoryError):
    """An allocation failed although the tensor is within `MAX_TENSOR_BYTES`."""


def is_over_tensor_limit(error: MemoryError) -> bool:
    """Return whether the failed allocation exceeded `MAX_TENSOR_BYTES`.

    NumPy's error has the shape and dtype. Any other `MemoryError` is assumed to exceed the limit.
    """
    shape, dtype = getattr(error, "shape", None), getattr(error, "dtype", None)
    return not (shape and dtype) or math.prod(shape) * dtype.itemsize > MAX_TENSOR_BYTES


@contextlib.contextmanager
def _limit_address_space(additional_bytes: int) -> Generator[None]:
    original_limits = soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + additional_bytes
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (limit if soft < 0 else min(limit, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original_limits)


def run_with_memory_limit(function: Callable[[], object], input_bytes: int) -> None:
    """Call `function` with a limited address space, so that a huge allocation fails immediately.

    If it raises `OutOfMemory`, call it again without the limit.
    """
    try:
        with _limit_address_space(MAX_TENSOR_BYTES + _TEMPORARY_SIZE_FACTOR * input_bytes):
            function()
    except OutOfMemory:
        function()
