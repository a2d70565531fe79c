"""Stubs for compiled programs, which record a script's inputs and return placeholder outputs."""

import contextlib
import functools
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import tvm_ffi

from tvmbench.model.captured import SYMBOLIC_SIZE
from tvmbench.model.graph import list_symbols, resolve
from tvmbench.model.script_trace import Array, CallId, ProgramCall, RunMode
from tvmbench.model.tensor_files import is_float
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.runtime import as_array
from tvmbench.tvm_api.sizes import bind_symbols, get_dimensions
from tvmbench.worker.build.user_module import (
    find_entry_name,
    find_written_parameters,
    list_parameters,
)
from tvmbench.worker.capture.module_tracking import ModuleState

# The number of distinct markers in a float narrower than 32 bits. It is the largest prime for which
# bfloat16 represents every marker, `n + 0.5`, exactly.
_NARROW_MARKER_COUNT = 127


class CallLog:
    """Records the calls of every `ExecutableStub` in a script, and generates their outputs."""

    def __init__(self, mode: RunMode) -> None:
        self.calls: dict[CallId, ProgramCall] = {}
        self.uses_markers = mode in (RunMode.MARK, RunMode.MARK_INVERTED)
        self._is_inverted = mode is RunMode.MARK_INVERTED
        self._rng, self._marker_count = np.random.RandomState(0), 0

    def make_output(self, shape: Sequence[int], dtype: str) -> Array:
        """Return zeros, or markers that are unique across outputs if `dtype` is wide enough."""
        if not self.uses_markers:
            return np.zeros(shape, dtype)
        values = self._rng.permutation(math.prod(shape)) + self._marker_count + 1
        self._marker_count += values.size
        if is_float(dtype):
            values = values % _NARROW_MARKER_COUNT if np.dtype(dtype).itemsize < 4 else values
            markers = (-values - 0.5 if self._is_inverted else values + 0.5).astype(dtype)
        else:
            markers = (values % 2 if dtype == "bool" else values).astype(dtype)
            markers = ~markers if self._is_inverted else markers
        return markers.reshape(shape)


def _hash_value(value: Any) -> bytes:
    if isinstance(value, list):
        content = b"".join(map(_hash_value, value))
    elif isinstance(value, np.ndarray):
        content = repr(value.shape).encode() + value.tobytes()
    else:
        content = repr(value).encode()
    return hashlib.sha256(content).digest()


def flatten_arguments(arguments: Sequence[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from flatten_arguments(argument) if isinstance(argument, list) else [argument]


class ExecutableStub:
    """A stub for both an executable and its virtual machine.

    `state` records the first call. Each call with new arguments appends a state to `states`.
    """

    def __init__(self, state: ModuleState, states: list[ModuleState], log: CallLog) -> None:
        self.state, self._states, self._log = state, states, log
        self._states_by_call: dict[bytes, ModuleState] = {}
        self._call_count = 0
        self._result: Any = mock.MagicMock()

    def _call(self, name: str | None, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        arguments = list(map(copy_argument, values))
        digest = _hash_value([name, arguments])
        if not self._states_by_call:
            self.state.entry, self.state.arguments = name, arguments
            self._states_by_call[digest] = self.state
        elif digest not in self._states_by_call:
            self._states.append(replace(self.state, entry=name, arguments=arguments, call_ids=()))
            self._states_by_call[digest] = self._states[-1]
        call_id = self.state.event, self._call_count
        self._states_by_call[digest].call_ids += (call_id,)
        self._call_count += 1
        tensors = [x for x in flatten_arguments(arguments) if isinstance(x, np.ndarray)]
        call, self._result = ProgramCall(tensors, []), mock.MagicMock()
        with contextlib.suppress(Exception):  # the module or its result type may be unknown
            module: Any = self.state.result
            function = module[name if name and name in module else find_entry_name(module)]
            if isinstance(function, tirx.PrimFunc):
                call = replace(call, outputs=self._write_buffers(function, values))
            else:
                call = self._make_results(function, tensors)
        self._log.calls[call_id] = call
        return self._result

    def _write_buffers(self, function: tirx.PrimFunc, values: Sequence[Any]) -> list[Array]:
        outputs = []
        for value, is_written in zip(values, find_written_parameters(function), strict=True):
            if is_written:
                buffer = as_array(value)
                if self._log.uses_markers:
                    buffer[...] = self._log.make_output(buffer.shape, buffer.dtype.name)
                outputs.append(buffer.copy())
        return outputs

    def _make_results(self, function: Any, tensors: Sequence[Array]) -> ProgramCall:
        sizes: dict[str, int] = {}
        relax_types = [
            relax_type for _, relax_type, is_tensor in list_parameters(function) if is_tensor
        ]
        for relax_type, tensor in zip(relax_types, tensors, strict=False):
            sizes |= bind_symbols(get_dimensions(relax_type) or (), tensor.shape)
        outputs, known_shapes = [], []

        def make_result(relax_type: Any) -> Any:
            if "Tuple" in type(relax_type).__name__:
                return tvm_ffi.Array(list(map(make_result, relax_type.fields)))
            shape = _resolve_shape(relax_type, sizes)
            known_shapes.append(shape is not None)
            shape = [SYMBOLIC_SIZE] * max(relax_type.ndim, 1) if shape is None else shape
            outputs.append(self._log.make_output(shape, compat.get_dtype(relax_type)))
            return core.make_tensor(outputs[-1])

        self._result = make_result(compat.get_type(function).ret)
        return ProgramCall(tensors, outputs, all(known_shapes))

    def get_outputs(self, _: str) -> Any:
        return self._result

    set_input = _call

    def __call__(self, *args: Any) -> Any:
        return self._call(None, *args)

    def __getitem__(self, name: str) -> Any:
        return functools.partial(self._call, name)

    def jit(self, *_: Any, **__: Any) -> "ExecutableStub":
        return self

    def __getattr__(self, name: str) -> Any:
        return mock.MagicMock()


def _resolve_shape(relax_type: Any, sizes: Mapping[str, int]) -> list[int] | None:
    dims = get_dimensions(relax_type)
    if dims is None or not set(list_symbols(dims)) <= sizes.keys():
        return None
    return list(resolve(dims, {"T.min": min, "T.max": max, **sizes}))


def copy_argument(value: Any) -> Any:
    """Return a snapshot of `value`, with its tensors converted to NumPy arrays."""
    if hasattr(value, "detach"):
        value = value.detach()
    if hasattr(value, "numpy") or isinstance(value, np.ndarray):
        return np.array(value if isinstance(value, np.ndarray) else value.numpy())
    if isinstance(value, list | tuple | tvm_ffi.Array) and not isinstance(value, tvm_ffi.Shape):
        return list(map(copy_argument, value))
    return value
