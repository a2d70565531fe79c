"""Detect copy kernels by running them. This is the fallback when the IR can't be analyzed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tvmbench.model.messages import DataFlow, Memory
from tvmbench.tvm_api.launches import LaunchFilter
from tvmbench.tvm_api.runtime import (
    as_array,
    describe_memory,
    load_tensor,
    start_threads,
)
from tvmbench.worker.execute.guard_pages import ALLOC_TENSOR, copy_arguments, poison_tensor

# Many samples are needed, since ReLU leaves half of random values unchanged, and `clip` even more.
_MIN_SAMPLED_ELEMENTS, _MAX_TRIAL_COUNT = 2**12, 256


class CopyDetector:
    """Runs a program once, and returns the data flow of each launch."""

    def __init__(self, vm: Any, launches: LaunchFilter, threads: int) -> None:
        self._vm, self._launches = vm, launches
        self._flows: list[DataFlow] = []
        start_threads(threads, TVM_THREAD_POOL_SPIN_COUNT="0")

    def trace_data_flows(self, inputs: Sequence[str]) -> list[DataFlow]:
        self._vm.set_instrument(self._on_vm_call)
        self._vm["main"](*map(load_tensor, inputs))
        return self._flows

    def _on_vm_call(self, function: Any, name: str, before: bool, result: Any, *args: Any) -> int:
        if name == ALLOC_TENSOR and not before:
            poison_tensor(result)
        elif before and (launch := self._launches.match_launch(function, name, args)):
            kernel, kernel_name, arguments = launch
            is_generated = self._launches.is_generated(kernel_name)
            self._flows.append(_trace_launch(kernel, arguments) if is_generated else DataFlow())
        return 0


def _get_bytes(array: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _is_identical(first: npt.NDArray[Any], second: npt.NDArray[Any]) -> bool:
    return first.dtype == second.dtype and np.array_equal(_get_bytes(first), _get_bytes(second))


def _trace_launch(kernel: Any, arguments: Sequence[Any]) -> DataFlow:
    """Run `kernel` on copies of its `arguments`. Unmodified arguments count as inputs."""
    copied_arguments, copies = copy_arguments(arguments, guarded=True)
    arrays = {index: copy.array for index, copy in copies.items()}
    kernel(*copied_arguments)
    outputs = [i for i in arrays if not _is_identical(arrays[i], as_array(arguments[i]))]
    inputs = [index for index in arrays if index not in outputs]

    # On real data an operator can look like a copy (ReLU on positive values), so retry with random
    # data.
    sources = _match_sources(arrays, inputs, outputs)
    min_size = min((arrays[index].size for index in outputs), default=1)
    rng = np.random.default_rng(0)
    for _ in range(min(-(-_MIN_SAMPLED_ELEMENTS // min_size), _MAX_TRIAL_COUNT)):
        if sources:
            for array in arrays.values():
                _fill_randomly(array, rng)
            kernel(*copied_arguments)
            sources = _match_sources(arrays, inputs, outputs)

    def describe_tensors(indices: Sequence[int]) -> tuple[Memory, ...]:
        return tuple(describe_memory(arguments[index]) for index in indices)

    bytes_written = sum(arrays[index].nbytes for index in outputs)
    return DataFlow(
        describe_tensors(inputs),
        describe_tensors(outputs),
        describe_tensors(sources),
        bytes_written,
    )


def _match_sources(
    arrays: Mapping[int, npt.NDArray[Any]], inputs: Sequence[int], outputs: Sequence[int]
) -> list[int]:
    """Return `inputs` if each equals an output and each output equals an input, otherwise []."""
    matches = [(i, o) for i in inputs for o in outputs if _is_identical(arrays[i], arrays[o])]
    is_copy = {index for match in matches for index in match} == {*inputs, *outputs}
    return list(inputs) if is_copy else []


def _fill_randomly(array: npt.NDArray[Any], rng: np.random.Generator) -> None:
    """Fill `array` with random bit patterns that a copy preserves."""
    bytes_view = _get_bytes(array)
    bytes_view[:] = rng.integers(
        2 if array.dtype == bool else 256, size=array.nbytes, dtype=np.uint8
    )
    if array.itemsize < 4:  # TVM may copy a narrow float through float32, which changes a NaN
        with np.errstate(invalid="ignore"):
            array[~np.isfinite(array)] = 0
