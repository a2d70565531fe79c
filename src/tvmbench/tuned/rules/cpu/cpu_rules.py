"""Selects and applies the schedule rule for a CPU kernel."""

from tvm import s_tir

from tvmbench.tuned.core.blocks import find_nodes, get_blocks
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.rules.cpu import cpu_steps
from tvmbench.tuned.rules.cpu.cpu_rows import schedule_row_by_row
from tvmbench.tuned.rules.cpu.cpu_transforms import schedule_tile_transform
from tvmbench.tuned.rules.cpu.micro_kernel import schedule_micro_kernel
from tvmbench.tuned.rules.cpu.register_tile import schedule_register_tile


def schedule_block_by_block(schedule: s_tir.Schedule, processor: Processor) -> bool:
    """Parallelise and vectorise each block separately. This fallback rule always applies."""
    for block in get_blocks(schedule):
        cpu_steps.schedule_standalone_block(block, processor)
    return True


def has_scalar_only_call(schedule: s_tir.Schedule, processor: Processor) -> bool:
    """Return whether the kernel calls a function that TVM can't vectorise."""
    calls = find_nodes("Call", *(block.body.value for block in get_blocks(schedule)))
    return any(call.op.name.endswith((".sinh", ".cosh")) for call in calls)


# The rules in priority order, keyed by the name in `Kernel.rule`. A rule that returns False leaves
# the schedule unchanged.
_RULES = {
    "micro_kernel": schedule_micro_kernel,
    "unscheduled": has_scalar_only_call,
    "tile_transform": schedule_tile_transform,
    "register_tile": schedule_register_tile,
    "row_by_row": schedule_row_by_row,
    "block_by_block": schedule_block_by_block,
}


def apply_rule(schedule: s_tir.Schedule, processor: Processor) -> str:
    """Schedule a kernel with the first rule that applies, and return that rule's name."""
    cpu_steps.inline_cheap_producers(schedule)
    return next(name for name, rule in _RULES.items() if rule(schedule, processor))
