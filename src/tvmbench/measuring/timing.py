"""Measures unpaired timings, for `tvmbench run`, pytest and the first point of a history."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tvmbench.analysis.sampler import Sampler, StoppingRule
from tvmbench.checking.case_run import CaseRun, as_error
from tvmbench.checking.devices import retry_on_device_loss
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import Placement, compute_calls_per_sample
from tvmbench.model.result import Finding, Result, Timing
from tvmbench.model.variant import Variant

# Each process has its own bias, so the samples are spread over several.
_PROCESS_COUNT = 5
_SAMPLES_PER_PROCESS = 3


@dataclass(frozen=True)
class SamplingBudget:
    """Sampling stops once more than `seconds` have elapsed and `min_samples` samples exist.

    With `min_samples` samples, it also stops after `_PROCESS_COUNT` processes.
    """

    min_samples: int = 3
    seconds: float = 0.3


class Timings:
    """The timing of each distinct program, shared by all the variants that compile to it."""

    def __init__(self) -> None:
        self._timings: dict[tuple[CaseRun, str | None], Timing | WorkerFailure] = {}

    def measure(
        self, checked: Sequence[tuple[CaseRun, Result]], sampling_budget: SamplingBudget
    ) -> None:
        """Time the programs in `checked` whose outputs are correct. Run no other work meanwhile.

        The programs are sampled round-robin, so that a period of high load affects all of them.
        """
        pending = {
            (run, result.program): _ProgramTimer(
                run, result.variant, sampling_budget
            ).iter_timings()
            for run, result in checked
            if result.correct and (run, result.program) not in self._timings
        }
        while pending:
            for key, timings in list(pending.items()):
                try:
                    self._timings[key] = next(timings)
                except WorkerFailure as failure:
                    self._timings[key] = failure
                except StopIteration:
                    del pending[key]

    def add_timing(self, run: CaseRun, result: Result) -> Result:
        """Return `result` with its program's timing, or with the failure that timing it raised."""
        timing = self._timings.get((run, result.program)) if result.correct else None
        if not isinstance(timing, WorkerFailure):
            return replace(result, timing=timing)
        if not timing.by_tvm:
            return as_error(result, timing)
        finding = Finding("run", f"{timing}, while it was timed", timing.evidence, kind=timing.kind)
        return run.apply_expectations(replace(result, findings=(finding,)))

    def time_result(self, run: CaseRun, result: Result, sampling_budget: SamplingBudget) -> Result:
        """Time the program of `result`, and return `result` with that timing."""
        self.measure([(run, result)], sampling_budget)
        return self.add_timing(run, result)


class _ProgramTimer:
    """Accumulates one program's samples, from a new process each time."""

    def __init__(self, run: CaseRun, variant: Variant, budget: SamplingBudget) -> None:
        self._run, self._variant, self._budget = run, variant, budget
        self._timing, self._seeds = Timing((), 0, None), itertools.count()

    def iter_timings(self) -> Iterator[Timing]:
        """Yield the accumulated timing after each process."""
        sampler = Sampler()

        def is_decided(timings: Sequence[Timing]) -> bool:
            has_min_samples = len(timings[-1].samples) >= self._budget.min_samples
            is_over_budget = sampler.seconds_spent > self._budget.seconds
            return has_min_samples and (is_over_budget or len(timings) >= _PROCESS_COUNT)

        # A pool that keeps changing devices discards the samples, and must not prevent the end.
        rule = StoppingRule(is_decided, max_attempts=_PROCESS_COUNT + self._budget.min_samples)
        return sampler.iter_samples(lambda: retry_on_device_loss(self._sample_process), rule)

    def _sample_process(self) -> Timing:
        placement = Placement(self._variant.threads, next(self._seeds))
        timer, device = self._run.builds.start_timer(self._variant, placement)
        with timer:
            # Samples from different devices are never mixed.
            samples = self._timing.samples if device == self._timing.timed_on else ()
            estimate = timer.call.warm_up()
            call_count = self._timing.number or compute_calls_per_sample(estimate)
            sample_count = _SAMPLES_PER_PROCESS
            if estimate * _SAMPLES_PER_PROCESS > self._budget.seconds / 2:
                # Another warm-up would exceed the budget, so this process takes all the samples.
                sample_count = max(self._budget.min_samples - len(samples), 1)
            samples += timer.call.sample(call_count, sample_count)
        self._timing = Timing(samples, call_count, device)
        return self._timing
