"""Selects and applies the schedule rule for a CUDA kernel."""

from tvm import s_tir

from tvmbench.tuned.core.blocks import get_blocks
from tvmbench.tuned.core.gpu import Gpu
from tvmbench.tuned.rules.cuda.cuda_rows import schedule_row_by_row
from tvmbench.tuned.rules.cuda.cuda_transforms import schedule_tile_transform
from tvmbench.tuned.rules.cuda.shared_tiles import schedule_shared_tiles
from tvmbench.tuned.rules.cuda.tensor_cores import schedule_tensor_cores


def apply_rule(schedule: s_tir.Schedule, gpu: Gpu) -> str:
    """Schedule a kernel with the first rule that applies, and return that rule's name."""
    if schedule_tensor_cores(schedule, gpu):
        return "tensor_cores"
    if schedule_tile_transform(schedule, gpu):
        return "tile_transform"
    if plan := schedule_shared_tiles(schedule, gpu):
        return plan
    reduces = any(block.reduced for block in get_blocks(schedule))
    schedule_row_by_row(schedule, gpu)
    return "row_by_row" if reduces else "thread_per_element"
