"""Measures a commit's times for a history, by pairing it with the history's anchor commit.

A series is one benchmark's times for one variant, and its anchor is its baseline commit. A level is
a distinct time in a series. A gap is a point whose paired measurement is inconclusive.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvmbench.analysis.history_levels import COMPILE_STEP, STEP, PairSources, find_level
from tvmbench.analysis.ratio_estimate import Thresholds
from tvmbench.checking.case_run import CaseRun
from tvmbench.ipc.once import Once
from tvmbench.machine.description import describe_machine
from tvmbench.measuring.anchor_runs import AnchorRuns
from tvmbench.measuring.compile_timing import sample_compile_time
from tvmbench.measuring.identical_code import IdenticalCodePolicy, IdenticalProgram
from tvmbench.measuring.paired_timing import ProgramPair, Side
from tvmbench.measuring.runtime_probes import RuntimeProbes
from tvmbench.measuring.session import Session
from tvmbench.measuring.timing import SamplingBudget
from tvmbench.model.case import Case
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.result import Result
from tvmbench.model.variant import Target, Variant
from tvmbench.storage.paired_log import Anchor, PairedLog, Point

# Trying a commit as a replacement anchor may require building it.
_MAX_REPLACEMENT_ANCHORS = 3


@dataclass(frozen=True)
class HistoryContext:
    """The commit that is being measured, and access to the stored results of other commits."""

    commit: str
    log: PairedLog
    list_stored: Callable[[str], Sequence[tuple[str, float]]]
    """Returns each commit that has a time in a series, with that time, the nearest commit first."""
    has_results: Callable[[str], bool]
    """Returns whether a commit's results are still in the history."""
    get_spec: Callable[[str], str]
    """Returns the `--tvm` value for a commit, or raises `CommitUnavailable`."""


@dataclass(frozen=True)
class _Subject:
    """A checked variant on this commit's TVM, and the series that its time belongs to."""

    series: str
    run: CaseRun
    result: Result

    @property
    def processor(self) -> str:
        gpu = self.run.worker.cuda.gpu if self.result.variant.target is Target.CUDA else None
        return " with ".join(filter(None, [_get_cpu_name(), gpu]))

    def compute_key(self, tvm_hash: str) -> str:
        """Hash everything that determines the time. The key is stored as `Point.program`."""
        parts = self.processor, self.result.program, self.result.metrics["code_hash"], tvm_hash
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _Quantity:
    """The method for measuring run time or compile time."""

    measure_unpaired: Callable[[], float | None]
    make_sources: Callable[[CaseRun], PairSources]
    """Returns the sources of paired samples, given the `CaseRun` on the anchor's TVM."""
    step: Thresholds


class AnchoredSession(Session):
    """A session on one commit's TVM, which also starts the TVMs of the anchors."""

    def __init__(self, spec: str, history: HistoryContext) -> None:
        super().__init__(spec, prefetch=True)
        self._history, self._log = history, history.log
        self._anchors, self._once = AnchorRuns(history.get_spec), Once()
        self.has_gap = False

    def close(self) -> None:
        self._anchors.close()
        super().close()

    def measure_run_time(
        self, series: str, case: Case, variant: Variant, sampling_budget: SamplingBudget
    ) -> float | None:
        """Return the seconds per call of a variant with correct values, or None for a gap.

        `sampling_budget` applies to the first point of a series, which is measured unpaired.
        """
        subject = _Subject(series, self.get_run(case), self.get_result(case, variant))
        key = subject.compute_key(subject.run.worker.runtime_hash)
        if stored := self._find_point(series, key):
            return self._reuse_point(stored, key)

        def make_sources(base: CaseRun) -> PairSources:
            programs = ProgramPair(Side(base, variant), Side(subject.run, variant))
            relinked = functools.partial(programs.sample_relinked, restarted=False)
            return PairSources(programs.sample, relinked, programs.sample_relinked)

        quantity = _Quantity(
            lambda: self.get_result(case, variant, sampling_budget).seconds, make_sources, STEP
        )
        if not (equivalence := self._find_equivalent_runtime(subject)):
            return self._get_seconds(self._add_point(subject, key, quantity))
        policy, equivalent_key = equivalence
        stored = self._find_point(series, equivalent_key)
        if stored and not policy.add_to_sample(subject.result):
            return self._reuse_point(stored, key)
        point = self._add_point(subject, key, quantity)
        if point.seconds and stored:
            policy.is_contradicted |= stored.seconds != point.seconds
        elif point.seconds:
            self._log.add(replace(point, program=equivalent_key, pairs=()))
        return self._get_seconds(point)

    def measure_compile_time(self, series: str, case: Case, variant: Variant) -> float | None:
        """Return the seconds that `variant` takes to compile, or None for a gap."""
        subject = _Subject(series, self.get_run(case), self.get_result(case, variant))
        key = subject.compute_key(subject.run.worker.build_hash + variant.id)
        if stored := self._find_point(series, key):
            return self._reuse_point(stored, key)

        def make_sources(base: CaseRun) -> PairSources:
            sample = functools.partial(sample_compile_time, (base, subject.run), variant)
            return PairSources(lambda: sample(False), lambda: sample(False), lambda: sample(True))

        quantity = _Quantity(lambda: subject.result.compile_seconds, make_sources, COMPILE_STEP)
        return self._get_seconds(self._add_point(subject, key, quantity))

    def _find_point(self, series: str, key: str) -> Point | None:
        """Return the stored point for `key`, unless it is a gap or its commit has been removed."""
        point = self._log.get_point(series, key)
        return (
            point if point and point.seconds and self._history.has_results(point.commit) else None
        )

    def _reuse_point(self, point: Point, key: str) -> float | None:
        commit = self._history.commit
        if point.program != key or (point.series, commit) in self._log.gaps:
            self._log.add(replace(point, program=key, commit=commit, pairs=()))
        return point.seconds

    def _get_seconds(self, point: Point) -> float | None:
        """Return the point's time. For a gap, return any time that the commit already has."""
        return point.seconds or dict(self._history.list_stored(point.series)).get(point.commit)

    def _find_equivalent_runtime(self, subject: _Subject) -> tuple[IdenticalCodePolicy, str] | None:
        """Probe whether the anchor's runtime and this commit's run the program equally fast.

        If they do, return the policy for the two runtimes, and the program's key computed with the
        anchor's `runtime_hash`.
        """
        worker = subject.run.worker
        anchor = next(iter(self._log.list_anchors(subject.series, subject.processor)), None)
        is_on_device = worker.has_device(subject.result.variant.target)
        if not anchor or anchor.commit == self._history.commit or is_on_device:
            return None
        base = self._anchors.get_worker(anchor.commit)
        if not base or base.runtime_hash == worker.runtime_hash:
            return None
        policy = self._once(
            ("policy", anchor.commit), lambda: IdenticalCodePolicy(RuntimeProbes((base, worker)))
        )
        min_seconds = min(self._log.get_levels(anchor.series, anchor.scale))
        if policy.needs_timing(IdenticalProgram(subject.result, min_seconds, STEP.min_change - 1)):
            return None
        return policy, subject.compute_key(base.runtime_hash)

    def _add_point(self, subject: _Subject, key: str, quantity: _Quantity) -> Point:
        """Measure and store a point. Without a usable anchor, this commit becomes the anchor."""
        commit = self._history.commit
        if not (anchor := self._find_anchor(subject)):
            if not (seconds := quantity.measure_unpaired()):
                raise WorkerFailure(f"{subject.result.case} failed while it was timed")
            anchor = Anchor(subject.series, subject.processor, commit, seconds, scale=commit)
        if anchor not in self._log.list_anchors(subject.series, subject.processor):
            self._log.add(anchor)
        point = Point(subject.series, key, commit, anchor.scale, anchor.seconds)
        if anchor.commit != commit:
            point = self._measure_point(point, anchor, subject, quantity)
        self._log.add(point)
        self.has_gap |= not point.seconds
        return point

    def _find_anchor(self, subject: _Subject) -> Anchor | None:
        """Return the latest anchor that still compiles the variant, or else a replacement.

        A replacement keeps its stored time, so that changing the anchor adds no step to the series.
        """
        series, processor = subject.series, subject.processor
        replacements = (
            Anchor(series, processor, commit, time, self._log.get_scales(series).get(time, commit))
            for commit, time in self._history.list_stored(series)[:_MAX_REPLACEMENT_ANCHORS]
        )
        for anchor in itertools.chain(self._log.list_anchors(series, processor), replacements):
            if anchor.commit == self._history.commit or self._anchors.can_compile(
                anchor.commit, subject.run, subject.result.variant
            ):
                return anchor
        return None

    def _measure_point(
        self, point: Point, anchor: Anchor, subject: _Subject, quantity: _Quantity
    ) -> Point:
        """Return `point` with its time measured against `anchor`, or as a gap if inconclusive."""
        base, variant = self._anchors.get_run(anchor.commit, subject.run), subject.result.variant
        margins = self._log.get_levels(anchor.series, anchor.scale)
        levels = {seconds / anchor.seconds: margin for seconds, margin in margins.items()}
        nearest = (time for _, time in self._history.list_stored(anchor.series) if time in margins)
        neighbour = next(nearest, anchor.seconds) / anchor.seconds
        previous = self._log.get_point(anchor.series, point.program)
        is_retry = previous and not previous.seconds and previous.anchor == anchor.commit
        stored_pairs = previous.pairs if previous and is_retry else ()

        # Variants that have the same two programs and the same levels are measured once.
        build = base.builds.get_build(variant)
        programs = build.lowered.fingerprint, build.get_thread_count(variant.threads), point.program
        ratios = tuple(round(ratio, 9) for ratio in [neighbour, *sorted(levels)])
        level, pairs = self._once(
            (subject.result.case, anchor.commit, programs, ratios),
            lambda: find_level(
                quantity.make_sources(base), stored_pairs, levels, neighbour, quantity.step
            ),
        )
        point = replace(point, seconds=None, anchor=anchor.commit, pairs=tuple(pairs))
        if not level:
            return point
        seconds = level.ratio * anchor.seconds
        if existing := next((time for time in margins if math.isclose(time, seconds)), None):
            return replace(point, seconds=existing, margin=level.margin, pairs=())
        return replace(point, seconds=seconds, margin=level.margin)


@functools.cache
def _get_cpu_name() -> str:
    return str(describe_machine()["cpu"])
