"""Registers tensor intrinsics for tiles of any size, in the operands' existing layouts."""

import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from tvmbench.tuned.core.blocks import Block
from tvmbench.tuned.microkernels import code
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.tir_building import make_buffer, make_function, make_store
from tvmbench.tvm_api.tir_reading import get_buffer, get_scope

Product = Callable[[Any, Any], Any]
DOT_DEPTH = 4
"""The number of int8 products that a dot instruction sums into one lane."""


@dataclass(frozen=True)
class Operand:
    """The dtype, indexing and storage scope of one operand of a tensor intrinsic."""

    dtype: str
    dims: tuple[tuple[str, int], ...]
    """For each dimension, the name of the loop that indexes it (or ""), and the stride."""
    scope: str = "global"

    def get_indices(self, **loops: Any) -> list[Any]:
        return [loops[name] * step if name else 0 for name, step in self.dims]


def register_intrinsic(
    loops: dict[str, int],
    operands: Sequence[Operand],
    emit_body: Callable[..., None],
    product: Product | None = None,
) -> str:
    """Register an intrinsic for `result += a * b`, and return its name.

    `loops` maps names to extents; names that start with k are reductions. `operands` is either
    [result, a, b], or [result] for an intrinsic that zeroes the result. `emit_body` receives a
    `CodeBuilder` and one buffer per operand.
    """
    shapes = [
        [i + 1 for i in o.get_indices(**{k: n - 1 for k, n in loops.items()})] for o in operands
    ]

    def build_function(write: Callable[..., Any], is_strided: bool = False) -> Any:
        buffers = [
            make_buffer(f"operand{index}", shape, operand.dtype, operand.scope, is_strided)
            for index, (shape, operand) in enumerate(zip(shapes, operands, strict=True))
        ]
        regions = list(map(code.select_region, buffers))
        reads = regions if operands[1:] else []
        return make_function(buffers, code.make_root_block(write(*buffers), reads, regions[:1]))

    def build_implementation(*buffers: Any) -> Any:
        emit_body(kernel := code.CodeBuilder(), *buffers)
        return kernel.body

    described = build_function(
        functools.partial(_build_description, loops, operands, product or operator.mul)
    )
    implemented = build_function(build_implementation, is_strided=True)
    name = f"tvmbench.{hashlib.sha256(implemented.script().encode()).hexdigest()[:16]}"
    s_tir.TensorIntrin.register(name, described, implemented, override=True)
    return name


def _build_description(
    loops: dict[str, int], operands: Sequence[Operand], product: Product, *buffers: Any
) -> Any:
    names = sorted(loops, key=lambda name: name[0] == "k")  # a block's reduction comes last
    inner, counters = ({name: tirx.Var(name, "int32") for name in names} for _ in range(2))
    accesses = [operand.get_indices(**inner) for operand in operands]
    total, *factors = map(tirx.BufferLoad, buffers, accesses)
    factors = [factor.astype(operands[0].dtype) for factor in factors]
    value = total + product(*factors) if factors else tirx.const(0, operands[0].dtype)
    regions = [
        code.select_region(b, [(i, 1) for i in indices])
        for b, indices in zip(buffers, accesses, strict=True)
    ]
    kinds = tirx.IterVar.DataPar, tirx.IterVar.CommReduce
    axes = [tirx.IterVar((0, loops[name]), inner[name], kinds[name[0] == "k"]) for name in names]
    store = make_store(buffers[0], accesses[0], value)
    block = tirx.SBlock(axes, regions if factors else [], regions[:1], "update", store)
    nest = tirx.SBlockRealize(list(counters.values()), True, block)
    return code.make_loop_nest(((counters[name], loops[name]) for name in loops), nest)


def describe_operands(core: Block, axes: dict[str, int]) -> list[Operand]:
    """Describe how a reduction's result and its two loads are indexed by the named axes."""

    def describe_dim(index: Any) -> tuple[str, int]:
        name = next((name for name, axis in axes.items() if axis in core.find_axes(index)), "")
        return name, (name and core.get_stride(index, axes[name])) or 0

    loads = {get_buffer(load).__chandle__(): load for load in core.loads}.values()
    accesses = [(core.buffer, core.body), *((get_buffer(x), x) for x in loads)]
    return [
        Operand(compat.get_dtype(b), tuple(map(describe_dim, x.indices)), get_scope(b))
        for b, x in accesses
    ]
