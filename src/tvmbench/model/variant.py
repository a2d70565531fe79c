"""The four axes along which a case is compiled and run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum


class StringEnum(str, Enum):
    """An enum that prints as its value."""

    def __str__(self) -> str:
        return str(self.value)


class Target(StringEnum):
    CPU = "cpu"
    CUDA = "cuda"


class Fusion(StringEnum):
    ON = "on"
    OFF = "off"
    PLAIN = "plain"


class Schedule(StringEnum):
    STOCK = "stock"
    DLIGHT = "dlight"
    TUNED = "tuned"


CPU_THREADS = (1, 2, 4, 8)
CUDA_THREADS = (0, 64, 128, 256, 512, 1024)
AXES: Mapping[str, Sequence[str | int]] = {
    "target": [target.value for target in Target],
    "fusion": [fusion.value for fusion in Fusion],
    "schedule": [schedule.value for schedule in Schedule],
    "threads": CPU_THREADS + CUDA_THREADS,
}


@dataclass(frozen=True)
class Variant:
    """A combination of target, fusion setting, schedule and thread count."""

    target: Target
    fusion: Fusion
    schedule: Schedule
    threads: int

    @property
    def id(self) -> str:
        return f"{self.target}-{self.fusion}-{self.schedule}-{self.threads}"

    @property
    def build(self) -> tuple[Target, Fusion, Schedule]:
        """The axes other than `threads`."""
        return self.target, self.fusion, self.schedule

    @property
    def block_threads(self) -> int:
        """The threads per CUDA block. It is 0 on a CPU, and if the schedule chooses the count."""
        return self.threads if self.target is Target.CUDA else 0

    @property
    def build_key(self) -> tuple[object, ...]:
        """The settings that determine the generated code. CPU threads are set at run time."""
        return *self.build, self.block_threads

    @property
    def baseline(self) -> "Variant":
        """The same `build` with one CPU thread, or with the schedule's default CUDA block size."""
        return replace(self, threads=_get_thread_counts(self.target, self.schedule)[0])

    @property
    def axes(self) -> dict[str, str | int]:
        return {
            "target": self.target.value,
            "fusion": self.fusion.value,
            "schedule": self.schedule.value,
            "threads": self.threads,
        }

    def __str__(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        if self.target is Target.CUDA:
            threads = f"{threads} a block" if self.threads else "default blocks"
        return f"{self.target}, fusion {self.fusion}, {self.schedule}, {threads}"


def _get_thread_counts(target: Target, schedule: Schedule) -> Sequence[int]:
    if target is Target.CPU:
        return CPU_THREADS
    return CUDA_THREADS if schedule is Schedule.TUNED else CUDA_THREADS[:1]


VARIANTS = tuple(
    Variant(target, fusion, schedule, threads)
    for target in Target
    for fusion in Fusion
    for schedule in Schedule
    if fusion is not Fusion.PLAIN or schedule is Schedule.STOCK
    for threads in _get_thread_counts(target, schedule)
)


def select_variants(**axis_values: Sequence[str | int] | None) -> list[Variant]:
    """Return the variants that match `axis_values` on every axis. `target` defaults to the CPU."""
    axis_values["target"] = axis_values.get("target") or [Target.CPU]
    return [
        variant
        for variant in VARIANTS
        if all(variant.axes[axis] in values for axis, values in axis_values.items() if values)
    ]
