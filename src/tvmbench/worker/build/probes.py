"""Microbenchmarks that each use one feature of TVM's runtime `count` times.

Each takes a float32 vector of `size` elements, and is compiled without fusion. `Probe.name` selects
the public function of that name, except that all probes of the C math library use `maths`.
"""

import functools
from collections.abc import Callable
from typing import Any

from tvm import relax, te

from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.tir_building import PARALLEL, make_call, make_loop, make_store

# Large enough that TVM allocates it from the workspace pool and not on the stack.
_WORKSPACE_ELEMENTS = 512


def _build_program(size: Any, emit_body: Callable[[relax.BlockBuilder, Any], Any]) -> core.IRModule:
    x, builder = relax.Var("x", compat.TensorType([size], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(emit_body(builder, x))
        builder.emit_func_output(result)
    return builder.get()


def _build_kernel_chain(
    size: Any, count: int, define_kernel: Callable[[te.Tensor], te.Tensor]
) -> core.IRModule:
    def emit_body(builder: relax.BlockBuilder, x: Any) -> Any:
        return functools.reduce(lambda y, _: builder.emit_te(define_kernel, y), range(count), x)

    return _build_program(size, emit_body)


def _define_negation(x: te.Tensor) -> te.Tensor:
    return te.compute(x.shape, lambda i: -x[i])


def call(size: int, count: int) -> core.IRModule:
    return _build_program(size, lambda builder, x: x)


def launch(size: int, count: int) -> core.IRModule:
    return _build_kernel_chain(size, count, _define_negation)


def allocation(size: int, count: int) -> core.IRModule:
    """Allocate `count` tensors. All are returned, so that none can reuse another's memory."""
    return _build_program(
        size, lambda builder, x: [builder.emit_te(_define_negation, x) for _ in range(count)]
    )


def workspace(size: int, count: int) -> core.IRModule:
    def define_kernel(x: te.Tensor) -> te.Tensor:
        temporary = te.compute([_WORKSPACE_ELEMENTS], lambda i: x[0])
        return te.compute(x.shape, lambda i: temporary[_WORKSPACE_ELEMENTS - 1 - i])

    return _build_kernel_chain(size, count, define_kernel)


def shapes(size: int, count: int) -> core.IRModule:
    """Evaluate a symbolic shape and create a view with that shape before each launch."""

    def define_kernel(x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape[:1], lambda i: -x[i, 0])

    def emit_body(builder: relax.BlockBuilder, x: Any) -> Any:
        for _ in range(count):
            x = builder.emit_te(define_kernel, builder.emit(relax.op.reshape(x, [length, 1])))
        return x

    length = compat.make_size_variable("n")
    return _build_program(length, emit_body)


def parallel(size: int, count: int) -> core.IRModule:
    def emit_body(sources: Any, results: Any) -> Any:
        i = tirx.Var("i", "int64")
        return make_loop(i, size, make_store(results[0], [i], sources[0][i]), PARALLEL)

    def define_kernel(x: te.Tensor) -> te.Tensor:
        return te.extern(x.shape, [x], emit_body, dtype="float32")

    return _build_kernel_chain(size, count, define_kernel)


def maths(size: int, count: int, function: str, operands: int) -> core.IRModule:
    def define_kernel(x: te.Tensor) -> te.Tensor:
        return te.compute(
            x.shape, lambda i: make_call(tirx.call_extern, x.dtype, function, *[x[i]] * operands)
        )

    return _build_kernel_chain(size, 1, define_kernel)
