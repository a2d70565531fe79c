"""The differences between the results of a base TVM and a new TVM."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tvmbench.model.outcome import Outcome
from tvmbench.model.result import METRICS
from tvmbench.model.variant import StringEnum, Variant

MEASURES = ("time", "compile_time", "memory")
FAIL_ON_CHOICES = ("checks", *MEASURES, *METRICS, "nothing")


class Verdict(StringEnum):
    SLOWER = "slower"
    FASTER = "faster"
    SAME = "same"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Ratio:
    """The ratio new / base, with its confidence interval. For memory, `slower` means more."""

    verdict: Verdict
    value: float | None = None
    low: float | None = None
    high: float | None = None
    pairs: tuple[tuple[float, float], ...] = ()
    """The base and the new measurement from each pair of processes."""
    seconds_spent: float = 0.0

    @property
    def changed(self) -> bool:
        return self.verdict in (Verdict.SLOWER, Verdict.FASTER)

    @property
    def base(self) -> float | None:
        """The median of the base's measurements."""
        return statistics.median(base for base, _ in self.pairs) if self.pairs else None

    @property
    def added(self) -> float:
        """The new measurement minus the base measurement."""
        return (self.base or 0) * ((self.value or 1) - 1)


@dataclass(frozen=True)
class KernelChange:
    """One kernel's time on each side.

    A time is None if that side lacks the kernel or is untimed.
    """

    name: str
    base_seconds: float | None
    new_seconds: float | None
    code_changed: bool


@dataclass(frozen=True)
class Explanation:
    """The kernels, the compiler pass and the diffs to which a change is attributed."""

    kernels: tuple[KernelChange, ...] = ()
    """The kernels, ordered by how much their time changed, largest first."""
    first_pass: str | None = None
    """The first pass from which the base IR and the new IR differ through to the end."""
    ir_diff: tuple[str, ...] = ()
    assembly_diff: tuple[str, ...] = ()
    ir_diff_error: str | None = None
    """Why the two sides' IR could not be compared."""


@dataclass(frozen=True)
class Change:
    case: str
    variant: Variant
    newly_failed: tuple[str, ...] = field(default=(), metadata={"alias": "broke"})
    """The checks that pass on the base side and fail on the new side."""
    fixed: tuple[str, ...] = ()
    metrics: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    evidence: tuple[str, ...] = ()
    """The findings of the new side's failed checks, except defects known on both sides."""
    regrouped: str | None = None
    """A description of the change in which operators are fused into each kernel."""
    compared: bool = True
    """False if the variant was skipped, had a harness error, or ran on neither side."""
    reason: str | None = None
    """Why the variant was skipped or, if `error` is set, the harness's error message."""
    error: bool = False
    measures: Mapping[str, Ratio] = field(default_factory=dict)
    same_as: Variant | None = None
    explanation: Explanation | None = None
    regressions: tuple[str, ...] = ()
    undecided: bool = False
    """Whether `Policy.is_gated("time")`, and the samples neither show nor rule out a regression."""
    suspected: bool = False
    """Whether there is evidence of a slowdown other than changed code.

    Examples are a slower or unmeasured runtime probe, and a time ratio that is likely slower.
    """
    unmeasured: tuple[str, ...] = ()
    """The gated compile costs for which there is no confidence interval."""
    unverified: tuple[str, ...] = ()
    """The checks and gated metrics that could not be compared."""
    missing_metrics: tuple[str, ...] = ()
    """The metrics that are missing on a side that has no defect."""
    waived: tuple[str, ...] = ()
    """The checks and measures that an option has turned off."""
    is_timeable: bool = False
    """Whether neither side has a defect, so that a slowdown can count as a regression."""

    @property
    def code_changed(self) -> bool:
        return "code_hash" in self.metrics

    @property
    def is_timing_unresolved(self) -> bool:
        """Whether the timing is `undecided` and there is other evidence of a change."""
        return self.undecided and (self.code_changed or self.suspected)

    @property
    def outcome(self) -> Outcome | None:
        """The outcome of all gates together, or None if there was nothing to compare."""
        if self.regressions:
            return Outcome.FAILED
        if self.error or self.is_timing_unresolved or self.unmeasured:
            return Outcome.UNVERIFIED
        return Outcome.PASSED if self.compared else None


@dataclass(frozen=True)
class Policy:
    """The criteria for a regression. `fail_above` is a slowdown in percent."""

    fail_on: tuple[str, ...] = ("checks", "copy_kernels", "time")
    fail_above: float = 5.0
    min_added_seconds: float = 5e-7
    """The minimum increase in time per call for identical code to count as a regression."""
    waived: tuple[str, ...] = ()
    """The checks and measures that an option has turned off, whatever `fail_on` says."""

    def is_gated(self, name: str) -> bool:
        return name in self.fail_on and name not in self.waived

    @property
    def limit(self) -> float:
        return 1 + self.fail_above / 100


@dataclass(frozen=True)
class Anomaly:
    """A variant that is slower than expected, relative to another variant on the same TVM."""

    case: str
    variant: Variant
    baseline: Variant = field(metadata={"alias": "against"})
    message: str = field(metadata={"alias": "complaint"})
    ratio: Ratio


@dataclass(frozen=True)
class ProbeChange:
    """The time ratio of one runtime probe between two TVMs."""

    name: str
    ratio: Ratio
    """The ratio, whose `pairs` are in seconds per probed operation."""


@dataclass(frozen=True)
class PassChange:
    """A confirmed slowdown of a compiler pass, or of LLVM."""

    name: str
    ratio: Ratio
    added_share: float
    """The added time, as a fraction of the base's total compile time."""
    cases: tuple[str, ...]
    """The ids of the cases on which the slowdown was confirmed."""
    other_cases_ratio: float | None = field(default=None, metadata={"alias": "elsewhere"})
    """The ratio over all other cases, if the slowdown is limited to `cases`."""


@dataclass(frozen=True)
class CompileChange:
    """The ratios of compile time and memory between two TVMs, over all cases."""

    time: Ratio
    memory: Ratio
    slower_passes: tuple[PassChange, ...] = ()


class CauseKind(StringEnum):
    """The category of a `Cause`, in order of decreasing severity."""

    CHECK = "check"
    ERROR = "error"
    METRIC = "metric"
    KERNEL = "kernel"
    RUNTIME = "runtime"
    COMPILE_TIME = "compile_time"
    MEMORY = "memory"


@dataclass(frozen=True)
class Cause:
    """A group of changes that have the same explanation."""

    kind: CauseKind
    summary: str
    cases: tuple[str, ...]
    regression: bool
    """Whether the cause makes the comparison fail."""
    label: str = field(metadata={"alias": "word"})
    """The label in reports, such as `regression`, `slower` or `fixed`."""
    ratio: float | None = None
    """The ratio new / base of the largest change in the group."""
    variant: Variant | None = None
    """The representative variant of `cases[0]`."""
    evidence: tuple[str, ...] = ()
    command: str | None = None
    """The suggested command to investigate the cause."""
