"""The tensor intrinsics for CPUs: an outer product, and a dot product of bytes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.tensor_intrinsic import DOT_DEPTH, Operand, register_intrinsic
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import llvm, tirx
from tvmbench.tvm_api.tir_reading import get_element_offset


@dataclass(frozen=True)
class PrefetchOffset:
    """The offset, in `k` and `column`, of the panel of operand `b` that is needed next."""

    k: int
    column: int
    shared: bool
    """Whether consecutive tiles, which are `tile_elements` apart in `a`, use the same panel."""
    tile_elements: int


def register_outer_product(
    loops: dict[str, int], operands: Sequence[Operand], lanes: int, prefetch: PrefetchOffset | None
) -> str:
    """Register an intrinsic over the loops k, row and column, and return its name.

    Each step of `k` adds the outer product of a column of operand `a` and a row of operand `b`.
    """
    columns = range(0, loops["column"], lanes)

    def emit_body(kernel: code.CodeBuilder, result: Any, a: Any, b: Any) -> None:
        # One buffer per row: TVM puts only small buffers on the stack, where LLVM can promote them
        # to registers.
        rows = [kernel.allocate_local("totals", [loops["column"]]) for _ in range(loops["row"])]
        cells = [(row, column) for row in range(len(rows)) for column in columns]
        for row, column in cells:
            kernel.store(
                rows[row],
                [column],
                code.load(result, operands[0].get_indices(row=row, column=column), lanes),
            )
        with kernel.emit_loop(tirx.const(loops["k"], "int32")) as k:
            if prefetch:
                # Tiles that share a panel each prefetch one vector per step, to spread the traffic.
                assigned_column = (
                    get_element_offset(a) // prefetch.tile_elements % len(columns) * lanes
                )
                for column in [assigned_column] if prefetch.shared else columns:
                    indices = operands[2].get_indices(
                        k=k + prefetch.k, column=column + prefetch.column
                    )
                    kernel.prefetch(b, indices, nearest=False)
            vectors = {
                c: kernel.bind(code.load(b, operands[2].get_indices(k=k, column=c), lanes))
                for c in columns
            }
            for row, column in cells:
                scalar = code.broadcast(code.load(a, operands[1].get_indices(k=k, row=row)), lanes)
                total = code.load(rows[row], [column], lanes)
                kernel.store(rows[row], [column], code.multiply_add(scalar, vectors[column], total))
        for row, column in cells:
            kernel.store(
                result,
                operands[0].get_indices(row=row, column=column),
                code.load(rows[row], [column], lanes),
            )

    return register_intrinsic(loops, operands, emit_body)


def register_multiply_add(operands: Sequence[Operand], lanes: int) -> str:
    """Register an intrinsic for one vector of an outer product, for partial tiles."""

    def emit_body(kernel: code.CodeBuilder, result: Any, a: Any, b: Any) -> None:
        origins = [operand.get_indices(column=0) for operand in operands]
        scalar = code.broadcast(code.load(a, origins[1]), lanes)
        vector, total = code.load(b, origins[2], lanes), code.load(result, origins[0], lanes)
        kernel.store(result, origins[0], code.multiply_add(scalar, vector, total))

    return register_intrinsic({"column": lanes}, operands, emit_body)


@dataclass(frozen=True)
class Dot:
    """A byte dot product: adds the products of four data and weight bytes to each 32-bit lane."""

    data_dtype: str | None
    """The dtype that the instruction requires of the data, or None if int8 and uint8 both work."""
    step: Callable[[Any, Any, Any, str], Any]
    """Updates the total. Takes the total, data and weights as int32 vectors, and the data dtype."""


def _emit_native_dot(name: str, total: Any, data: Any, weights: Any, dtype: str) -> Any:
    # Before LLVM 22, x86's intrinsic declared its bytes as 32-bit lanes.
    if "x86" not in name or llvm.version_major() >= 22:
        data, weights = code.cast_bits(dtype, data), code.cast_bits("int8", weights)
    return code.call_llvm(name, compat.get_dtype(total), total, data, weights)


def _extract_byte(vector: Any, dtype: str, bits: int, byte: int) -> Any:
    """Extract the byte at index `byte` from each `bits`-wide lane, and extend it to `bits`."""
    wide = code.cast_bits(f"{dtype.removesuffix('8')}{bits}", vector)
    up, down = (
        tirx.const(n, compat.get_dtype(wide).partition("x")[0])
        for n in (bits - 8 - 8 * byte, bits - 8)
    )
    lanes = code.count_lanes(wide)
    return code.cast_bits(
        f"int{bits}", (wide << code.broadcast(up, lanes)) >> code.broadcast(down, lanes)
    )


def _emit_pairwise_dot(name: str, total: Any, data: Any, weights: Any, dtype: str) -> Any:
    """Compute the dot product with 16-bit multiplies, because x86's 8-bit multiply saturates."""
    for byte in range(2):
        pair = _extract_byte(data, dtype, 16, byte), _extract_byte(weights, "int8", 16, byte)
        total += code.call_llvm(name, compat.get_dtype(total), *pair)
    return total


def _emit_bytewise_dot(total: Any, data: Any, weights: Any, dtype: str) -> Any:
    for byte in range(DOT_DEPTH):
        total += _extract_byte(data, dtype, 32, byte) * _extract_byte(weights, "int8", 32, byte)
    return total


def select_dot(processor: Processor) -> Dot:
    """Return the fastest byte dot product that `processor` supports."""
    bits = processor.vector_bits
    for feature, applies, dtype, step, name in (
        ("avx512vnni", True, "uint8", _emit_native_dot, f"x86.avx512.vpdpbusd.{bits}"),
        ("avxvnni", bits != 512, "uint8", _emit_native_dot, f"x86.avx512.vpdpbusd.{bits}"),
        ("avx512bw", bits == 512, None, _emit_pairwise_dot, "x86.avx512.pmaddw.d.512"),
        ("avx2", bits == 256, None, _emit_pairwise_dot, "x86.avx2.pmadd.wd"),
        ("dotprod", bits == 128, "int8", _emit_native_dot, "aarch64.neon.sdot"),
    ):
        if applies and feature in processor.features:
            return Dot(dtype, functools.partial(step, f"llvm.{name}"))
    return Dot(None, _emit_bytewise_dot)


def register_dot(operands: Sequence[Operand], processor: Processor) -> str:
    """Register a byte dot product over the loops column and k, for one vector of results."""
    lanes, step = processor.lanes, select_dot(processor).step

    def emit_body(kernel: code.CodeBuilder, *buffers: Any) -> None:
        origins = [operand.get_indices(column=0, k=0) for operand in operands]
        total, data, weights = map(
            code.load, buffers, origins, (lanes, DOT_DEPTH, DOT_DEPTH * lanes)
        )
        data = kernel.bind(code.broadcast(code.cast_bits("int32", data), lanes))
        weights = kernel.bind(code.cast_bits("int32", weights))
        kernel.store(buffers[0], origins[0], step(total, data, weights, operands[1].dtype))

    return register_intrinsic({"column": lanes, "k": DOT_DEPTH}, operands, emit_body)
