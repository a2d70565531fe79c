"""Calls a function with the stack at a given offset within a cache line.

The ABI aligns the stack to 16 bytes, so a kernel that spills wider vectors can be 17% slower at
one offset than at another. The offset depends on the callers' frames, so it differs between builds
of TVM's runtime.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from tvmbench.tvm_api.runtime import ALIGNMENT, LIBC

T = TypeVar("T")
_MAX_PADDING_WORDS = 24


def _call_with_stack_padding(word_count: int, function: Callable[[], T]) -> T:
    """Call `function` from a C callback whose `word_count` unused arguments pad the stack."""
    outcome: Future[T] = Future()

    def run_function(*_: int) -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    ctypes.CFUNCTYPE(None, *[ctypes.c_long] * word_count)(run_function)(*[0] * word_count)
    return outcome.result()


def _measure_stack_offset() -> int:
    """Return the offset in a cache line of a struct that `dl_iterate_phdr` puts on the stack."""
    offsets = []

    def record_offset(record: int, *_: int) -> int:
        offsets.append(record % ALIGNMENT)
        return 1  # stops the iteration

    callback_type = ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t
    )
    LIBC.dl_iterate_phdr(callback_type(record_offset), None)
    return offsets[0]


@functools.cache
def find_stack_paddings() -> list[int]:
    """Return one padding, in words, for each distinct stack offset."""
    if sys.platform != "linux":
        return [0]
    by_offset = {
        _call_with_stack_padding(n, _measure_stack_offset): n
        for n in reversed(range(_MAX_PADDING_WORDS))
    }
    return [by_offset[offset] for offset in sorted(by_offset)]


def call_at_stack_offset(offset_index: int, function: Callable[[], T]) -> T:
    """Call `function` at stack offset number `offset_index`, modulo the number of offsets."""
    return _call_with_stack_padding(
        find_stack_paddings()[offset_index % len(find_stack_paddings())], function
    )
