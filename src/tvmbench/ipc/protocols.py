"""What each object in a worker process offers, so that mypy checks both ends of every call.

A method that returns another of these is used with `WorkerProcess.fork` or `become`. Tensors
travel as the paths of .npy files.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tvmbench.model.case import Case
from tvmbench.model.messages import (
    Analysis,
    BuildRequest,
    CudaTools,
    Installation,
    Launch,
    Linked,
    Lowered,
    Placement,
    Rpc,
    Settings,
    Signature,
    Stage,
    Trace,
)
from tvmbench.model.result import Finding
from tvmbench.model.variant import Variant


class ServesTvm(Protocol):
    """The first process, which has imported TVM. Whatever might crash is called in a child."""

    def installation(self) -> Installation: ...
    def unsuitable_numpy(self) -> str | None: ...
    def probe_serialisation(self) -> None: ...
    def probe_compiler(self) -> None: ...
    def check_case(self, case: Case) -> None: ...
    def check_settings(self, settings: Settings) -> None: ...
    def import_intrinsics(self) -> None: ...
    def device_cores(self, place: Rpc) -> int: ...
    def cuda_tools(self, place: Rpc | None) -> CudaTools: ...
    def adopt(self, pickled: bytes, outputs: int, file: str) -> Signature: ...
    def compiler(self, request: BuildRequest) -> "Compiles": ...
    def roofline(self, settings: Settings, read: int, written: int) -> "HasRoofline": ...


class Compiles(Protocol):
    """A variant that is still to be compiled."""

    def lower(self, allow_slow_imports: bool) -> "Links": ...
    def show(self, stages: Sequence[Stage]) -> None: ...
    def passes(self) -> list[tuple[str, str]]: ...
    def build_cost(self, inputs: Sequence[str]) -> tuple[float, float]: ...


class Links(Protocol):
    """A variant that has been through the Relax passes."""

    def summary(self) -> Lowered: ...
    def link(self) -> "Runnable": ...


class Runnable(Protocol):
    """A variant that has machine code."""

    def summary(self) -> Linked: ...
    def kernel_code(self, name: str) -> list[str]: ...
    def witnesses(self, launches: Sequence[Launch], threads: int) -> list[Finding]: ...
    def work(self, launch: Launch) -> int: ...
    def analyse(self, launches: Sequence[Launch], trace: Trace) -> Analysis: ...
    def checked_run(self, threads: int, guarded: bool) -> "Traces": ...
    def stopwatch(self, inputs: Sequence[str], placement: Placement) -> "TimesHere": ...
    def on_device(
        self, inputs: Sequence[str], placement: Placement, allowance: float
    ) -> "TimesOnDevice": ...


class Traces(Protocol):
    """Follows one call of a program, launch by launch."""

    def run(self, inputs: Sequence[str], folder: str) -> Trace: ...


class TimesCalls(Protocol):
    """A program that can be timed from Python, in turn with the peers."""

    def time_from_python(self) -> float: ...


class Times(TimesCalls, Protocol):
    """Times a compiled program, wherever it runs."""

    def warm_up(self) -> float: ...
    def sample(self, number: int, repeat: int) -> tuple[float, ...]: ...


class TimesHere(Times, Protocol):
    """Times a compiled program on this machine's processor."""

    def undisturbed_sample(self, number: int) -> float | None: ...
    def kernel_seconds(self) -> list[float]: ...


class TimesOnDevice(Times, Protocol):
    """Runs and times a compiled program on a GPU or a remote device."""

    def name(self) -> str: ...
    def run(self, fresh: Sequence[bool], folder: str) -> tuple[str, ...]: ...


class HasRoofline(Protocol):
    """Holds the compiled kernels that measure the machine's roofline."""

    def timer(self, threads: int) -> "TimesRoofline": ...


class TimesRoofline(Protocol):
    """Measures memory bandwidth and peak arithmetic throughput."""

    def speeds(self) -> tuple[float, float]: ...


class ServesPeers(Protocol):
    """The first process of the peers, which has imported both libraries."""

    def versions(self) -> dict[str, str]: ...
    def runner(
        self, library: str, case: Case, files: Mapping[str, str], variant: Variant, how: str | None
    ) -> "RunsPeer": ...


class RunsPeer(TimesCalls, Protocol):
    """Runs a case in a peer library."""

    def save(self, folder: str) -> tuple[str, list[str]]: ...
    def try_next(self) -> bool: ...
