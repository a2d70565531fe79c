"""Schedules each kernel of a module, with the rules of the current target."""

import math
from dataclasses import replace
from typing import Any

from tvm import s_tir

from tvmbench.model.tuned_marks import RULE_ATTRIBUTE
from tvmbench.tuned.core.blocks import (
    NAME_ATTRIBUTE,
    Block,
    estimate_extent,
    get_blocks,
    get_static_extent,
    list_parameter_buffers,
)
from tvmbench.tuned.core.gpu import Gpu
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.rules.cpu import cpu_rules as cpu
from tvmbench.tuned.rules.cpu.micro_kernel import is_micro_kernel
from tvmbench.tuned.rules.cuda import cuda_rules as cuda
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import ir, tirx
from tvmbench.tvm_api.tir_building import narrow_indices
from tvmbench.tvm_api.tir_reading import get_body


def _can_narrow_to_int32(function: tirx.PrimFunc, blocks: list[Block]) -> bool:
    # Before TVM 0.27, narrowing produces mixed dtypes in a conditional index.
    if any(block.has_conditional_index for block in blocks):
        return False
    return all(
        buffer is not None
        and compat.get_dtype(buffer) != "int64"
        and all(map(get_static_extent, buffer.shape))
        and math.prod(map(int, buffer.shape)) < 2**30
        for buffer in [*list_parameter_buffers(function), *(block.buffer for block in blocks)]
    )


def _schedule_kernel(name: str, function: tirx.PrimFunc, threads: int) -> tirx.PrimFunc:
    root = getattr(get_body(function), "block", None)
    if "tirx.is_scheduled" in function.attrs or root is None or root.name_hint != "root":
        return function
    shapes = (
        "x".join(map(str, map(estimate_extent, buffer.shape)))
        for buffer in list_parameter_buffers(function)
        if buffer is not None
    )
    schedule = s_tir.Schedule(function.with_attr(NAME_ATTRIBUTE, f"{name} {' '.join(shapes)}"))
    blocks = [block for block in get_blocks(schedule) if not is_micro_kernel(block)]
    # No rule applies to hand-written loop nests, such as those of sorts and scans.
    if not get_blocks(schedule) or not all(block.is_simple_nest for block in blocks):
        return function
    if _can_narrow_to_int32(function, blocks):
        # Lowering would narrow the loops anyway, but too late for `partition_loop`.
        schedule = s_tir.Schedule(narrow_indices(schedule.mod))
    if gpu := Gpu.get_current():
        rule = cuda.apply_rule(schedule, replace(gpu, threads=threads))
    else:
        rule = cpu.apply_rule(schedule, Processor.get_current())
    return schedule.mod["main"].with_attr({"tirx.is_scheduled": True, RULE_ATTRIBUTE: rule})


def ScheduleKernels(threads: int = 0) -> Any:
    """Return the pass that schedules each kernel.

    On CUDA, `threads` sets the threads per block of elementwise kernels and reductions.
    """

    def transform(module: ir.IRModule, _: Any) -> ir.IRModule:
        module = module.clone()
        for name, function in module.functions_items():
            if isinstance(function, tirx.PrimFunc):
                module[name] = _schedule_kernel(name.name_hint, function, threads)
        return module

    return ir.transform.module_pass(transform, opt_level=0, name="tvmbench.ScheduleKernels")
