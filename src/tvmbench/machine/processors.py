"""Reads the affinity mask, the cgroup CPU quotas and the SMT topology from Linux."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path


def count_usable_processors(root: Path = Path("/")) -> int:
    """Return the number of processors that the affinity mask and the CPU quotas allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(math.floor(min([allowed or 1, *_iter_cpu_quotas(root)])), 1)


def _iter_cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quotas, in processors, of this process's cgroups and their ancestors."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for directory in (group, *group.parents):
            # A group without a quota has no such file, or "max" or -1 in it.
            with contextlib.suppress(OSError, ValueError):
                quota, period = (root / "sys/fs/cgroup" / directory / "cpu.max").read_text().split()
                yield int(quota) / int(period)
            with contextlib.suppress(OSError):
                legacy = root / "sys/fs/cgroup/cpu" / directory
                quota = (legacy / "cpu.cfs_quota_us").read_text()
                if "cpu" in controllers.split(",") and int(quota) > 0:
                    yield int(quota) / int((legacy / "cpu.cfs_period_us").read_text())


def order_by_physical_core(processors: list[int], root: Path = Path("/")) -> list[int]:
    """Sort `processors` so that one of each physical core precedes all SMT siblings."""
    sibling_counts, ranks = Counter[str](), {}
    for processor in processors:
        siblings = root / f"sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list"
        core = siblings.read_text() if siblings.exists() else str(processor)
        ranks[processor] = sibling_counts[core]
        sibling_counts[core] += 1
    return sorted(processors, key=ranks.__getitem__)
