"""Describes the host machine, for saved results and cache keys."""

import ctypes
import os
import platform
import sys

from tvmbench.machine.processors import count_usable_processors


def count_cores() -> int:
    """Return the number of processors that this process can use concurrently."""
    return count_usable_processors()


def get_current_processor_index() -> int:
    """Return the index, in the affinity mask, of the processor that runs this thread.

    The scheduler prefers an idle processor, so this is usually the least loaded one.
    """
    if sys.platform != "linux":
        return 0
    return sorted(os.sched_getaffinity(0)).index(ctypes.CDLL(None).sched_getcpu())


def get_machine_identity() -> tuple[object, ...]:
    """Return a key that distinguishes machines that share a home directory."""
    return platform.node(), platform.machine(), count_cores()


def describe_machine() -> dict[str, str | int]:
    from asv import util  # a slow import, which only saving results needs

    return {
        "cpu": util.get_cpu_info(),
        "arch": platform.machine(),
        "cores": count_cores(),
        "memory_bytes": util.get_memsize(),
        "os": f"{platform.system()} {platform.release()}",
    }
