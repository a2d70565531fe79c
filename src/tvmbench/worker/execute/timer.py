"""Times a program with TVM's own evaluator, so that Python's overhead is not counted."""

import functools
import itertools
import mmap
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tvmbench.model.messages import KernelSubset, Placement, compute_calls_per_sample
from tvmbench.model.tensor_files import load_array, save_array
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.failure_attribution import attribute_failures
from tvmbench.tvm_api.launches import LaunchFilter
from tvmbench.tvm_api.runtime import (
    ALIGNMENT,
    as_array,
    as_tensor,
    is_tensor,
    start_threads,
)
from tvmbench.worker.execute import memory_placement
from tvmbench.worker.execute.call_timer import CallTimer, pin

# A kernel that takes at least this long is timed once, during the call. A faster one is repeated.
_LONG_KERNEL_SECONDS = 0.002


class ProgramTimer(CallTimer):
    """Times a whole program."""

    def __init__(
        self,
        load: Callable[[], Any],
        launches: LaunchFilter,
        inputs: Sequence[str],
        placement: Placement,
        is_inplace: bool,
    ) -> None:
        """`load` creates a virtual machine. With `is_inplace`, the program writes its inputs."""
        self._vm, self._launches, self._is_inplace = load(), launches, is_inplace
        start_threads(placement.threads)
        # Forked processes would allocate at the same addresses, so random padding is inserted.
        self._rng = random.Random(placement.seed)
        self._padding: list[Any] = []
        self._pages = (
            memory_placement.SharedPages(placement.pages, placement.seed)
            if placement.pages
            else None
        )
        self._arguments = [self._allocate_argument(load_array(path)) for path in inputs]
        if self._pages:
            self._map_shared_pages(load(), self._pages, placement.shares_buffers)
        self._allocate_padding()
        self._vm.save_function("main", "timed", *self._arguments, include_return=False)
        super().__init__(self._vm["timed"], placement.threads)
        pin(placement)
        self._get_evaluator = functools.cache(
            lambda number, repeat: compat.make_time_evaluator(
                self._vm.module, "timed", core.get_cpu(), number, repeat
            )
        )

    def _allocate_padding(self) -> None:
        size = self._rng.randrange(ALIGNMENT, 16 * mmap.PAGESIZE, ALIGNMENT)
        self._padding.append(core.make_tensor(np.empty(size, np.uint8)))

    def _allocate_argument(self, data: npt.NDArray[Any]) -> Any:
        if (
            self._pages
            and not self._is_inplace
            and 0 < data.nbytes <= memory_placement.MAX_SHARED_BUFFER_BYTES
        ):
            return as_tensor(self._pages.copy_array(data))
        self._allocate_padding()
        return core.make_tensor(data)

    def _map_shared_pages(
        self, dry_run_vm: Any, pages: memory_placement.SharedPages, include_buffers: bool
    ) -> None:
        """Move the weights, and with `include_buffers` the outputs and workspaces, to `pages`.

        A dry run locates the buffers. TVM's pooled allocators reuse the same ones in later calls.
        """
        allocated: dict[int, int] = {}
        weights: dict[int, Any] = {}
        arguments = {as_array(argument).ctypes.data for argument in self._arguments}

        def on_vm_call(function: Any, name: str, before: bool, result: Any, *args: Any) -> int:
            if before:
                self._allocate_padding()
                for tensor in (value for value in args if is_tensor(value)):
                    if (address := as_array(tensor).ctypes.data) not in {*arguments, *allocated}:
                        weights[address] = tensor
            elif name == "vm.builtin.alloc_tensor":
                address = as_array(result).ctypes.data
                allocated[address] = max(as_array(result).nbytes, allocated.get(address, 0))
            return 0

        dry_run_vm.set_instrument(on_vm_call)
        with attribute_failures():
            # A call's outputs live until the next call ends, so two sets of buffers alternate.
            for _ in range(2):
                dry_run_vm["main"](*self._arguments)
        for tensor in weights.values():
            if 0 < as_array(tensor).nbytes <= memory_placement.MAX_SHARED_BUFFER_BYTES:
                memory_placement.set_data_pointer(tensor, pages.copy_array(as_array(tensor)))
        self._padding.append(weights)  # keep alive: a destructor would free the shared pages
        if include_buffers:
            for address, size in [*allocated.items(), *memory_placement.iter_workspaces()]:
                pages.map_over_buffer(address, size)

    def sample(self, number: int, repeat: int) -> tuple[float, ...]:
        with attribute_failures():
            return tuple(self._get_evaluator(number, repeat)().results)

    def _profile(self, on_launch: Callable[[str, Sequence[Any]], None]) -> list[float]:
        """Time each launch of one call. The VM instrument stays set, so don't time later calls."""
        seconds: list[float] = []
        running: list[tuple[str, Sequence[Any], float]] = []

        def on_vm_call(function: Any, name: str, before: bool, result: Any, *args: Any) -> int:
            if running:
                kernel, arguments, start = running.pop()
                elapsed = time.perf_counter() - start
                is_short = elapsed < _LONG_KERNEL_SECONDS and self._launches.is_generated(kernel)
                seconds.append(
                    self._time_kernel(kernel, arguments, elapsed) if is_short else elapsed
                )
            elif before and (launch := self._launches.match_launch(function, name, args)):
                on_launch(*launch[1:])
                running.append((*launch[1:], time.perf_counter()))
            return 0

        self._vm.set_instrument(on_vm_call)
        with attribute_failures():
            self._vm["main"](*self._arguments)
        return seconds

    def _time_kernel(self, name: str, arguments: Sequence[Any], estimated_seconds: float) -> float:
        number = compute_calls_per_sample(estimated_seconds, _LONG_KERNEL_SECONDS / 2)
        evaluator = compat.make_time_evaluator(
            self._launches.library, name, core.get_cpu(), number, 3
        )
        return float(evaluator(*arguments).min)

    def measure_kernel_seconds(self) -> list[float]:
        return self._profile(lambda name, arguments: None)

    def save_kernel_subset(self, indices: Sequence[int], directory: str) -> KernelSubset | None:
        """Save the arguments of the launches at `indices`. Return None if one can't be replayed."""
        saved: list[tuple[str, tuple[Any, ...]]] = []
        counter, files = itertools.count(), (f"{directory}/{n}" for n in itertools.count())

        def serialize_argument(value: Any) -> Any:
            if not is_tensor(value):
                return value if isinstance(value, int | float) else None
            if str(value.dtype) != as_array(value).dtype.name:
                return None
            return save_array(next(files), as_array(value))

        def save_launch(name: str, arguments: Sequence[Any]) -> None:
            if next(counter) in indices:
                saved.append((name, tuple(map(serialize_argument, arguments))))

        seconds = self._profile(save_launch)
        if any(None in args or not self._launches.is_generated(name) for name, args in saved):
            return None
        return KernelSubset(tuple(saved), sum(seconds[index] for index in indices) / sum(seconds))
