"""The checks, metrics and timing of one variant of one case."""

import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvmbench.model.outcome import Outcome
from tvmbench.model.variant import StringEnum, Variant

CHECKS = ("compile", "bounds", "run", "values")
EXECUTION_CHECKS = ("run", "values")
"""The checks that `--compile-only` waives."""
METRICS: Mapping[str, type] = {
    "kernels": int,
    "copy_kernels": int,
    "layout_kernels": int,
    "constant_kernels": int,
    "bytes_read": int,
    "bytes_written": int,
    "temp_bytes": int,
    "arithmetic_ops": int,
    "parallel_loops": int,
    "vector_loops": int,
    "code_size": int,
    "rewrites": list,
    "intrinsics": list,
    "geometry": list,
    "code_hash": str,
    "block_threads": int,
    "shared_bytes": int,
    "wasteful_launches": int,
    "registers": int,
    "spill_bytes": int,
    "instructions": list,
}
CUDA_METRICS = tuple(METRICS)[tuple(METRICS).index("block_threads") :]
# Some keys of `Result.runtime_calls`.
KERNEL_LAUNCH = "kernel launch"
PARALLEL_LAUNCH, WORKSPACE = "TVMBackendParallelLaunch", "TVMBackendAllocWorkspace"


class Status(StringEnum):
    PASS = "pass"
    FAIL = "fail"
    KNOWN = "known"
    COMPILED = "compiled"
    UNVERIFIED = "unverified"
    SKIP = "skip"
    ERROR = "error"


class Role(StringEnum):
    """The classification of a kernel by its effect on the data."""

    COMPUTE = "compute"
    COPY = "copy"
    LAYOUT = "layout"
    PASSTHROUGH = "handover"
    """A copy from an argument to a result, which is required because the two must not alias."""


@dataclass(frozen=True)
class Grid:
    """The grid and block dimensions of a GPU launch."""

    blocks: tuple[int, ...]
    threads: tuple[int, ...]
    shared_bytes: int
    inefficiency: str | None = field(metadata={"alias": "waste"})
    """Why the launch underuses the GPU, or None if it does not."""

    def __str__(self) -> str:
        blocks, threads = (
            re.sub(r"(x1)+$", "", "x".join(map(str, sizes)))
            for sizes in (self.blocks, self.threads)
        )
        return f"{blocks} blocks of {threads}"


@dataclass(frozen=True)
class Kernel:
    """The operators, tensor shapes and schedule rule of one kernel launch."""

    name: str
    operators: tuple[str, ...]
    role: Role
    reads: tuple[tuple[int, ...], ...]
    writes: tuple[tuple[int, ...], ...]
    bytes_written: int
    constant: bool
    """Whether the kernel reads only weights, and so could have run at compile time."""
    rule: str | None
    """The `tuned` rule that scheduled the kernel."""
    code_hash: str
    grids: tuple[Grid, ...] = ()


class Fault(StringEnum):
    """The kinds of check failure that need specific handling."""

    RAISED = "raised"
    CRASH = "crash"
    HANG = "hang"
    WRONG_TYPE = "wrong type"
    """The number of outputs, or an output's shape or dtype, differs from the reference."""
    NONDETERMINISTIC = "nondeterministic"
    """A data race, or results that differ between calls on the same inputs."""


@dataclass(frozen=True)
class Finding:
    """A failed check. If a `known` row matches the failure, `known` is that row's `why`."""

    check: str
    message: str
    evidence: tuple[str, ...] = ()
    known: str | None = None
    kind: Fault | None = None
    summary: str | None = None
    """For the `values` check, a one-line description of the mismatched elements."""
    distance: int | None = None
    """For an integer metric, the distance between the actual and the expected value."""
    mismatch_counts: tuple[int, ...] = ()
    """For the `values` check, the number of mismatched elements in each output."""
    max_error: float | None = None
    """For the `values` check, the maximum absolute error, clamped to the largest finite float."""
    matches_any_symptom: bool = False
    """Whether the matching `known` row omits `seen`, and so matches any failure of this check."""

    def add_evidence(self, lines: Iterable[str]) -> "Finding":
        return replace(self, evidence=(*self.evidence, *lines))

    @property
    def symptom(self) -> str:
        """The text that is searched for a `known` row's `seen` value."""
        return self.summary or self.message

    @property
    def is_fatal(self) -> bool:
        """Whether the failure would crash or hang an application that uses TVM."""
        return self.kind in (Fault.CRASH, Fault.HANG)


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]
    """Seconds per call."""
    number: int
    """Calls per sample."""
    timed_on: str | None = None
    """The device that was timed, or None for this machine's processor."""


@dataclass(frozen=True)
class Result:
    case: str
    variant: Variant
    status: Status
    checked: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    stale: tuple[str, ...] = ()
    """A message for each `known` row whose failure no longer occurs."""
    reason: str | None = None
    """Why the status is `skip` or `error`.

    An `error` has findings if TVM raised an exception in a call from the `tuned` package. The
    defect may then be in TVM or in `tuned`.
    """
    metrics: Mapping[str, Any] = field(default_factory=dict)
    launches: tuple[Kernel, ...] = ()
    program: str | None = None
    """A key that is equal for the variants of a case that have the same code and threads."""
    same_as: Variant | None = None
    compile_seconds: float | None = None
    timing: Timing | None = None
    device: str | None = None
    """The device on which values were checked, or None for this machine's processor."""
    unchecked: tuple[str, ...] = ()
    """A message for each check that this machine can't make, with what the check requires."""
    unverified: tuple[str, ...] = ()
    """The checks recorded as unverified. `unverified_checks` adds required ones that never ran."""
    waived: tuple[str, ...] = ()
    """The checks that an option has turned off."""
    missing_capabilities: Mapping[str, str] = field(default_factory=dict)
    """The cause of each missing capability that this variant would have used."""
    is_retired: bool = False
    """Whether the variant is skipped because it needs a feature that this TVM has removed."""
    undecidable: bool = False
    """Whether the status is `error` because the case's data can't expose incorrect values."""
    reference: str | None = None
    """The source of the expected values, if the case has a `module` and no `reference`."""
    runtime_calls: Mapping[str, int] = field(default_factory=dict)
    """The number of calls to each runtime or library function in one call of the program.

    A function that a kernel calls in a loop, such as `expf`, counts once for that kernel.
    """

    @property
    def failed(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(finding.check for finding in self.findings))

    @property
    def has_defect(self) -> bool:
        """Whether one of `CHECKS` failed, as opposed to a metric's expectation."""
        return not set(self.failed).isdisjoint(CHECKS)

    @property
    def check_outcomes(self) -> dict[str, Outcome]:
        """The outcome of each check. A check in neither `checked` nor `failed` is unverified."""
        names = dict.fromkeys([*CHECKS, *self.checked, *self.unverified])
        outcomes = dict.fromkeys(names, Outcome.UNVERIFIED)
        outcomes |= {name: Outcome.PASSED for name in self.checked if name not in self.unverified}
        return outcomes | dict.fromkeys(self.failed, Outcome.FAILED)

    @property
    def unverified_checks(self) -> tuple[str, ...]:
        """The required checks that are unverified.

        A waived check is not required, nor is one that a defect prevented. `run` is required only
        if `unverified` lists it, because an emulator can check `values` without running natively.
        """
        optional = {*(CHECKS if self.has_defect else ["run"])} - {*self.unverified}
        return tuple(
            name
            for name, outcome in self.check_outcomes.items()
            if outcome is Outcome.UNVERIFIED and name not in (*optional, *self.waived)
        )

    @property
    def outcome(self) -> Outcome | None:
        """The outcome of all checks together, or None if the variant was skipped."""
        if self.status is Status.SKIP:
            return None
        if self.status is Status.FAIL:
            return Outcome.FAILED
        is_verified = self.status is not Status.ERROR and not self.unverified_checks
        return Outcome.PASSED if is_verified else Outcome.UNVERIFIED

    @property
    def failed_check_count(self) -> int | None:
        """The number of failed checks, or None if skipped, or if unverified and not `FAIL`."""
        is_unverified = self.unverified_checks and self.status is not Status.FAIL
        return None if is_unverified or self.status is Status.SKIP else len(self.failed)

    @property
    def missing_causes(self) -> list[str]:
        return [f"no {name}: {cause}" for name, cause in self.missing_capabilities.items()]

    @property
    def unverified_causes(self) -> list[str]:
        return [*self.missing_causes, *self.unchecked]

    @property
    def correct(self) -> bool:
        """Whether the program ran without a defect, and can therefore be timed."""
        return "run" in self.checked and not self.has_defect and self.status is not Status.ERROR

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.timing.samples) if self.timing else None
