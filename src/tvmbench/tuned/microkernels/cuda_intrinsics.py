"""The CUDA intrinsics for `dp4a` and tensor cores.

The OpenCL emulation of CUDA can't run tensor cores, so each kernel is also saved untensorized.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from tvmbench.model.tuned_marks import save_kernel
from tvmbench.tuned.core.blocks import Block, get_kernel_name
from tvmbench.tuned.core.gpu import WARP_SIZE, require_wmma
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.tensor_intrinsic import (
    DOT_DEPTH,
    Operand,
    Product,
    describe_operands,
    register_intrinsic,
)
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.tir_building import make_buffer, make_call

FRAGMENTS = {"float16": (16, 16, 16), "int8": (8, 32, 16), "int4": (8, 8, 32)}
"""The WMMA fragment shape (m, n, k) for each operand dtype."""


def save_before_tensorize(block: Block) -> None:
    """Save the current PrimFunc of `block`, if a `tuned_marks.before_tensorize` context is open."""
    save_kernel(get_kernel_name(block.schedule).partition(" ")[0], block.schedule.mod["main"])


def use_dp4a(core: Block, loop: Any) -> None:
    """Tensorize `loop`, which must run along the block's last axis, with `dp4a`."""
    operands = describe_operands(core, {"k": len(core.extents) - 1})

    def emit_body(kernel: code.CodeBuilder, *buffers: Any) -> None:
        origins = [operand.get_indices(k=0) for operand in operands]
        total, *vectors = map(code.load, buffers, origins, (1, DOT_DEPTH, DOT_DEPTH))
        kernel.store(
            buffers[0],
            origins[0],
            make_call(tirx.call_pure_extern, "int32", "__dp4a", *vectors, total),
        )

    save_before_tensorize(core)
    core.schedule.tensorize(loop, register_intrinsic({"k": DOT_DEPTH}, operands, emit_body))


def multiply_nibbles(a: Any, b: Any) -> Any:
    """Return the dot product of `a` and `b`: bytes of two int4 values, sign-extended to int32."""
    return (a // 16) * (b // 16) + ((a + 8) % 16 - 8) * ((b + 8) % 16 - 8)


def register_warp_product(loops: Mapping[str, int], operands: Sequence[Operand], kind: str) -> str:
    """Register an intrinsic for a warp's tile. It starts from zero, so it needs no init block.

    The loops `row`, `column` and `k` index within a fragment, and `rows` and `columns` index the
    fragments. Other loops are reductions. For int4, `k` counts bytes.
    """
    require_wmma()
    shape, per_byte = FRAGMENTS[kind], 2 if kind == "int4" else 1
    tiles = {
        "a": _list_fragment_origins(loops, "rows", "row", shape[0]),
        "b": _list_fragment_origins(loops, "columns", "column", shape[1]),
    }
    cells = list(itertools.product(*map(enumerate, tiles.values())))

    def allocate_fragments(
        kernel: code.CodeBuilder, scope: str, dtype: str, count: int, size: int
    ) -> Any:
        buffer = make_buffer(scope, [count * size], dtype, f"wmma.{scope}")
        kernel.allocate(buffer)
        return buffer.data

    def locate_fragment(
        buffer: Any, operand: Operand, indices: Any, names: Sequence[str], access: str
    ) -> Any:
        """Return a fragment's address, its stride, and `row_major` or `col_major`."""
        first, second = ([name for name, _ in operand.dims].index(name) for name in names)
        offset = sum(
            i * stride
            for i, stride in zip(operand.get_indices(**indices), buffer.strides, strict=True)
        )
        stride = buffer.strides[min(first, second)] * (per_byte if access == "r" else 1)
        order = "row_major" if first < second else "col_major"
        return buffer.access_ptr(access, offset=offset), stride, order

    def emit_body(kernel: code.CodeBuilder, result: Any, a: Any, b: Any) -> None:
        with kernel.bind_threads("threadIdx.x", WARP_SIZE):
            m, n, k = shape
            sums = allocate_fragments(kernel, "accumulator", operands[0].dtype, len(cells), m * n)
            left = allocate_fragments(kernel, "matrix_a", kind, len(tiles["a"]), m * k)
            right = allocate_fragments(kernel, "matrix_b", kind, len(tiles["b"]), k * n)
            for cell in range(len(cells)):
                zero = tirx.const(0, operands[0].dtype)
                kernel.evaluate(tirx.tvm_fill_fragment(sums, *shape, cell, zero))
            steps = {name: k // per_byte if name == "k" else 1 for name in loops if name[0] == "k"}
            extents = [tirx.const(loops[name] // step, "int32") for name, step in steps.items()]
            with kernel.emit_loops(extents) as counters:
                indices = {name: k * steps[name] for name, k in zip(steps, counters, strict=True)}
                for buffer, operand, starts, storage, names in (
                    (a, operands[1], tiles["a"], left, ("row", "k")),
                    (b, operands[2], tiles["b"], right, ("k", "column")),
                ):
                    for index, start in enumerate(starts):
                        location = locate_fragment(buffer, operand, indices | start, names, "r")
                        kernel.evaluate(
                            tirx.tvm_load_matrix_sync(storage, *shape, index, *location)
                        )
                for cell, ((i, _), (j, _)) in enumerate(cells):
                    kernel.evaluate(tirx.tvm_mma_sync(sums, cell, left, i, right, j, sums, cell))
            for cell, ((_, row), (_, column)) in enumerate(cells):
                location = locate_fragment(
                    result, operands[0], row | column, ("row", "column"), "w"
                )
                kernel.evaluate(tirx.tvm_store_matrix_sync(sums, *shape, cell, *location))

    product: Product | None = multiply_nibbles if kind == "int4" else None
    return register_intrinsic(dict(loops), operands, emit_body, product)


def _list_fragment_origins(
    loops: Mapping[str, int], outer: str, inner: str, size: int
) -> list[dict[str, int]]:
    pairs = itertools.product(range(loops.get(outer, 1)), range(0, loops[inner], size))
    return [{outer: first, inner: second} for first, second in pairs]


def register_empty_init(loops: Mapping[str, int], result: Operand) -> str:
    """Register a no-op intrinsic to replace the init block of a warp product."""
    spatial = {name: extent for name, extent in loops.items() if name[0] != "k"}
    return register_intrinsic(
        spatial, [result], lambda kernel, _: kernel.evaluate(tirx.const(0, "int32"))
    )
