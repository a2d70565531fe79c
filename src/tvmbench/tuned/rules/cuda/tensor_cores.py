"""The CUDA rule for tensor cores: each warp accumulates a few fragments of the result."""

from tvm import s_tir

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.blocks import find_largest_divisor, get_blocks, get_extent, get_kernel_name
from tvmbench.tuned.core.gpu import Gpu
from tvmbench.tuned.microkernels import cuda_intrinsics
from tvmbench.tuned.microkernels.tensor_intrinsic import describe_operands
from tvmbench.tuned.rules.cuda import cuda_steps
from tvmbench.tuned.rules.cuda.cuda_rows import schedule_block_by_block

TENSOR_CORES = "tvmbench.tensor_cores"
"""Annotates a product with its fragment `kind`, and the axes that `register_warp_product` names."""


def schedule_tensor_cores(schedule: s_tir.Schedule, gpu: Gpu) -> bool:
    blocks = get_blocks(schedule)
    if not (core := next((b for b in blocks if TENSOR_CORES in b.node.annotations), None)):
        return False
    schedule_block_by_block([block for block in blocks if block is not core], gpu)
    annotation = dict(core.node.annotations[TENSOR_CORES])
    kind, name = str(annotation.pop("kind")), get_kernel_name(schedule)
    rows, columns, _ = cuda_intrinsics.FRAGMENTS[kind]
    # A warp computes up to `reuse` x `reuse` fragments, so each load is used `reuse` times.
    reuse = choose(f"{name}: fragments a side", 2, (1, 4))
    axes = {str(key): int(axis) for key, axis in annotation.items()}
    axes |= {f"k{axis}": axis for axis in core.reduced[:-1]} | {"k": core.reduced[-1]}
    sizes = {key: int(core.extents[axis]) for key, axis in axes.items()}
    for outer, inner, size in (("rows", "row", rows), ("columns", "column", columns)):
        key, unit = (outer, 1) if outer in sizes else (inner, size)
        sizes[key] = unit * find_largest_divisor(sizes[key] // unit, reuse)
    sizes = {key: sizes[key] for key in sorted(axes, key=axes.__getitem__) if sizes[key] > 1}

    loops, inner_loops = core.loops, []
    for key, size in sizes.items():
        if axes[key] in core.reduced:
            inner_loops.append(loops[axes[key]])
        else:
            loops[axes[key]], loop = schedule.split(loops[axes[key]], [None, size])
            inner_loops.append(loop)
    tiles = [loops[axis] for axis in core.spatial]
    unit_loops = [
        loops[axis] for axis in core.reduced if axis not in core.drop_unit_axes(core.reduced)
    ]
    schedule.reorder(*tiles, *unit_loops, *inner_loops)
    operands = describe_operands(core, {key: axes[key] for key in sizes})
    # Blockize before fusing the tile loops, because TVM can't find the tile in fused indices.
    update_block = schedule.blockize(inner_loops[0])
    tile = schedule.fuse(*tiles)
    # All threads of a warp must execute a WMMA instruction, so no thread block may be partial.
    warps = find_largest_divisor(
        int(get_extent(schedule, tile)), choose(f"{name}: warps", 4, (2, 8))
    )
    cuda_steps.bind_to_grid(schedule, tile, warps, "threadIdx.y")
    init_block = schedule.decompose_reduction(
        update_block, [*unit_loops, schedule.add_unit_loop(update_block)][0]
    )
    cuda_intrinsics.save_before_tensorize(core)
    schedule.tensorize(init_block, cuda_intrinsics.register_empty_init(sizes, operands[0]))
    schedule.tensorize(update_block, cuda_intrinsics.register_warp_product(sizes, operands, kind))
    return True
