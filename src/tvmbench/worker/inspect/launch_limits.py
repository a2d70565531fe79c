"""Check launches against the per-compute-capability limits in CUDA's programming guide."""

import math
import re
from collections.abc import Iterator

from tvmbench.model.result import Finding
from tvmbench.worker.inspect.loops import DeviceLaunch

_MAX_EXTENTS = {
    "blockIdx.x": ("gridDim.x", 2**31 - 1),
    "blockIdx.y": ("gridDim.y", 65535),
    "blockIdx.z": ("gridDim.z", 65535),
    "threadIdx.x": ("blockDim.x", 1024),
    "threadIdx.y": ("blockDim.y", 1024),
    "threadIdx.z": ("blockDim.z", 64),
}
_MAX_BLOCK_THREADS = 1024
_MAX_STATIC_SHARED_BYTES = 48 * 1024
_MAX_LOCAL_BYTES = 512 * 1024
# Shared memory per block. Each entry applies from its compute capability up to the next entry.
_MAX_SHARED_KIB = {0: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 120: 99}


def _get_max_shared_bytes(arch: str) -> int:
    capability = int(re.sub(r"\D", "", arch) or 0)
    return 1024 * _MAX_SHARED_KIB[max(key for key in _MAX_SHARED_KIB if key <= capability)]


def find_exceeded_limits(launch: DeviceLaunch, kernel: str, arch: str) -> Iterator[Finding]:
    extents = launch.extents
    threads = math.prod(extents.get(f"threadIdx.{axis}", 1) for axis in "xyz")
    quantities = [
        *((name, extents.get(tag, 1), limit) for tag, (name, limit) in _MAX_EXTENTS.items()),
        ("threads in a block", threads, _MAX_BLOCK_THREADS),
        ("bytes in a static shared array", launch.largest_static_array, _MAX_STATIC_SHARED_BYTES),
        ("bytes of shared memory", launch.shared_bytes, _get_max_shared_bytes(arch)),
        ("bytes in a thread's local array", launch.largest_local_array, _MAX_LOCAL_BYTES),
    ]
    for name, actual, limit in quantities:
        if actual > limit:
            message = f"{kernel} can't be launched: {name} = {actual}, over CUDA's limit of {limit}"
            yield Finding("bounds", message)
