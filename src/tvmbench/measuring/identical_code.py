"""Decides when a program whose machine code is identical on two TVMs must be timed.

Only TVM's runtime can slow such a program. Probes, which are microbenchmarks of the runtime, bound
that slowdown, and a sample of programs is timed to validate the bound. `compare` and ASV histories
both use this policy.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tvmbench.analysis.ratio_estimate import RUN_TIME
from tvmbench.analysis.runtime_costs import compute_min_seconds
from tvmbench.measuring.runtime_probes import RuntimeProbes
from tvmbench.model.case import Case
from tvmbench.model.change import Policy, Ratio, Verdict
from tvmbench.model.result import Result
from tvmbench.model.variant import Schedule, Target

_SAMPLE_SIZE = 6
# An unscheduled program with more operations than this is too slow for the sample.
_MAX_SAMPLED_OPERATIONS = 3e7
# The approximate cost of a virtual machine call that only the new side makes.
_SECONDS_PER_ADDED_CALL = 5e-8


@dataclass(frozen=True)
class IdenticalProgram:
    """A program with the same machine code on both TVMs."""

    result: Result
    min_seconds: float
    """A lower bound on its time per call."""
    tolerance: float
    """The relative change of its time that may go unmeasured."""
    added_seconds: float = 0
    """The cost of the runtime calls that only the new side makes."""

    @classmethod
    def from_results(cls, base: Result, new: Result, policy: Policy) -> IdenticalProgram:
        """Describe a compared program. Its `tolerance` is half the slowdown that `policy` gates."""
        # For a call shorter than this, the threshold is `min_added_seconds`, not `policy.limit`.
        crossover = policy.min_added_seconds / max(policy.limit - 1, RUN_TIME.min_change - 1)
        added_calls = max(sum(new.runtime_calls.values()) - sum(base.runtime_calls.values()), 0)
        min_seconds = max(compute_min_seconds(new), crossover, 1e-9)
        return cls(new, min_seconds, (policy.limit - 1) / 2, added_calls * _SECONDS_PER_ADDED_CALL)


class IdenticalCodePolicy:
    """The policy for one pair of TVMs. `probes` is None if the programs run on a device."""

    def __init__(self, probes: RuntimeProbes | None) -> None:
        self._probes = probes
        self.is_contradicted = False
        """Whether a timed program exceeded the probes' bound. If so, every program is timed."""
        self._sample: set[Hashable] = set()
        self._timed_calls: set[tuple[Target, str]] = set()

    def add_to_sample(self, result: Result) -> bool:
        """Add the program of `result` unless the sample is full. Return whether it is a member."""
        if len(self._sample) < _SAMPLE_SIZE:
            self._sample.add((result.case, result.program))
        return (result.case, result.program) in self._sample

    def needs_timing(self, program: IdenticalProgram) -> bool:
        """Return whether `program` could have changed by its tolerance.

        Without probes, the first program to call each runtime function is always timed.
        """
        calls = {(program.result.variant.target, name) for name in program.result.runtime_calls}
        if not self._probes and not calls <= self._timed_calls:
            self._timed_calls |= calls
            return True
        bound = self._compute_bound(program, program.min_seconds)
        return self.is_contradicted or bound is None or bound >= program.tolerance

    def is_suspected(self, program: IdenticalProgram) -> bool:
        """Return whether a measured slowdown, of a probe or the sample, reaches the tolerance."""
        slowdown = program.added_seconds / program.min_seconds
        if self._probes:
            slowdown += self._probes.compute_measured_slowdown(program.result, program.min_seconds)
        return self.is_contradicted or (slowdown > 0 and slowdown >= program.tolerance)

    def record_ratio(self, program: IdenticalProgram, ratio: Ratio, policy: Policy) -> None:
        """Set `is_contradicted` if `ratio` exceeds the probes' bound by the tolerance."""
        # For a case resumed from the journal, this call also measures the probes that it needs.
        bound = self._compute_bound(program, ratio.base or 1)
        is_slower = ratio.verdict is Verdict.SLOWER and ratio.added >= policy.min_added_seconds / 2
        if is_slower and bound is not None:
            self.is_contradicted |= (ratio.low or 1) - 1 - bound >= program.tolerance

    def _compute_bound(self, program: IdenticalProgram, seconds: float) -> float | None:
        """Return the largest relative change of a call of `seconds`, or None if it is unknown."""
        bound = self._probes.compute_max_change(program.result, seconds) if self._probes else 0
        return None if bound is None else bound + program.added_seconds / seconds


class SamplePlan:
    """Spreads the sample evenly over cases that are known in advance, preferring the tag `real`."""

    def __init__(self, cases: Sequence[Case], is_on_device: bool) -> None:
        pool = [case for case in cases if "real" in case.tags] or cases
        stride = max(len(pool) / _SAMPLE_SIZE, 1)
        self._case_ids = [pool[int(n * stride)].id for n in range(min(len(pool), _SAMPLE_SIZE))]
        self._is_on_device = is_on_device

    def sort_cases(self, cases: Sequence[Case]) -> list[Case]:
        """Move the sampled cases to the front, since their times decide what else is timed."""
        return sorted(cases, key=lambda case: case.id not in self._case_ids)

    def select_programs(self, case: Case, identical: Sequence[Result]) -> list[Result]:
        """Return the sampled programs of `case`: the first or the last eligible one, or both."""
        if case.id not in self._case_ids:
            return []
        eligible = [
            result
            for result in identical
            if self._is_on_device
            or result.variant.schedule is Schedule.TUNED
            or result.metrics.get("arithmetic_ops", 0) < _MAX_SAMPLED_OPERATIONS
        ]
        if self._case_ids.index(case.id) % 2:
            eligible.reverse()
        ends = eligible[:1] + eligible[1:][-1:]
        return ends[: math.ceil(_SAMPLE_SIZE / len(self._case_ids))]
