"""Vector code for reductions along a contiguous axis."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvmbench.tuned.core.blocks import MOVE_COST
from tvmbench.tuned.microkernels import code

# The number of independent accumulators that hides the instruction latency.
_ACCUMULATORS = 8
Combine = Callable[[Any, Any], Any]


def reduce_row(
    kernel: code.CodeBuilder, size: int, lanes: int, term: Any, combine: Combine, identity: float
) -> Any:
    """Reduce the vectors `term(column)` over a row to one vector, with its lanes uncombined."""
    chains = _ACCUMULATORS if lanes >= 16 else _ACCUMULATORS * 3 // 4
    identity_vector = code.broadcast(identity, lanes)
    looped = size - size % (chains * lanes) if size >= 2 * chains * lanes else 0
    parts = []
    if looped:
        totals = kernel.allocate_local("totals", [chains, lanes])
        parts = [code.load(totals, [chain, 0], lanes) for chain in range(chains)]
        for chain in range(chains):
            kernel.store(totals, [chain, 0], identity_vector)
        with kernel.emit_loop(size // (chains * lanes)) as step:
            values = kernel.interleave(term, [(step * chains + c) * lanes for c in range(chains)])
            for chain, (total, value) in enumerate(zip(parts, values, strict=True)):
                kernel.store(totals, [chain, 0], combine(total, value))
    rest = range(looped, size, lanes)
    parts += kernel.interleave(term, [min(column, size - lanes) for column in rest])
    if remainder := size % lanes:  # mask the lanes in which the last vector overlaps
        lane_indices = [lane + lanes if lane < lanes - remainder else lane for lane in range(lanes)]
        parts[-1] = code.shuffle([parts[-1], identity_vector], lane_indices)
    return functools.reduce(combine, parts)


def reduce_lanes(kernel: code.CodeBuilder, vectors: Sequence[Any], combine: Combine) -> Any:
    """Reduce each of `vectors` across its lanes, and return one vector of the results.

    The number of vectors must be a power of two, and at most the lane count. Each step combines
    two vectors into one, which costs about three operations per input vector.
    """
    vectors, stride = list(map(kernel.bind, vectors)), code.count_lanes(vectors[0])
    while stride > 1:
        stride //= 2
        groups = [vectors[first : first + 2] for first in range(0, len(vectors), 2)]
        low = [lane for lane in range(sum(map(code.count_lanes, groups[0]))) if not lane & stride]
        high = [lane + stride for lane in low]
        vectors = [
            kernel.bind(combine(code.shuffle(g, low), code.shuffle(g, high))) for g in groups
        ]
    return vectors[0]


def build_global_avg_pool(nchw: Sequence[int], result_shape: Sequence[int], lanes: int) -> Any:
    """Build a global average pool. `result_shape` starts with the batch and the channels."""
    batch, channels, *image = nchw
    size = math.prod(image)
    lanes = min(lanes, code.round_down_to_power_of_two(size))
    plane_count = math.gcd(channels, lanes)
    x, result = code.declare_buffer("x", nchw), code.declare_buffer("result", result_shape)
    kernel = code.MicroKernel("plane_means", [batch, channels // plane_count])
    n, group = kernel.task_indices

    def sum_plane(plane: int) -> Any:
        def load_vector(pixel: Any) -> Any:  # rows are contiguous, so `pixel` may exceed the width
            return code.load(x, [n, group * plane_count + plane, 0, pixel], lanes)

        return kernel.bind(reduce_row(kernel, size, lanes, load_vector, operator.add, 0))

    sums = reduce_lanes(kernel, list(map(sum_plane, range(plane_count))), operator.add)
    means = kernel.bind(sums / code.broadcast(size, plane_count))
    for plane in range(plane_count):
        indices = [n, group * plane_count + plane, 0, 0][: len(result_shape)]
        kernel.store(result, indices, code.shuffle([means], [plane]) if plane_count > 1 else means)
    spans = [(n, 1), (group * plane_count, plane_count)]
    return kernel.build_function([x], result, spans, MOVE_COST * plane_count * size)
