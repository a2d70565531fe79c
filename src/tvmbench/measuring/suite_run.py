"""Checks cases in parallel, and then times them while nothing else runs."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tvmbench.checking.case_run import CaseRun
from tvmbench.checking.suite import check_all
from tvmbench.environments.tvm_worker import Worker
from tvmbench.measuring.checkpoint import resume_from_journal
from tvmbench.measuring.paired_timing import confirm_anomalies
from tvmbench.measuring.peer_timing import Peers
from tvmbench.measuring.timing import SamplingBudget, Timings
from tvmbench.model.case import Case
from tvmbench.model.change import Anomaly
from tvmbench.model.outcome import Outcome
from tvmbench.model.peer_times import PeerTimes
from tvmbench.model.result import Result
from tvmbench.model.variant import Variant
from tvmbench.storage.journal import Journal

# Programs stay loaded from their check until they are timed, so the batch size bounds memory.
CASES_PER_BATCH = 8


class CaseResults(NamedTuple):
    """The results, anomalies and peer times of one case."""

    results: list[Result]
    anomalies: list[Anomaly]
    peer_times: list[PeerTimes]

    @property
    def is_sound(self) -> bool:
        return all(result.outcome is not Outcome.UNVERIFIED for result in self.results)


def run_suite(
    worker: Worker,
    cases: Sequence[Case],
    variants: Sequence[Variant],
    sampling_budget: SamplingBudget | None = None,
    peers: Peers | None = None,
) -> Iterator[CaseResults]:
    """Check `cases` and yield them in order. With a `sampling_budget`, also time them."""
    size = CASES_PER_BATCH if sampling_budget else max(len(cases), 1)
    for start in range(0, len(cases), size):
        runs, timings = [CaseRun(worker, case) for case in cases[start : start + size]], Timings()
        checked: Iterable[list[Result]] = check_all(runs, variants)
        if sampling_budget:
            checked = list(checked)
            pairs = zip(runs, checked, strict=True)
            timings.measure(
                [(run, result) for run, results in pairs for result in results], sampling_budget
            )
        for run, results in zip(runs, checked, strict=True):
            with run:
                timed = [timings.add_timing(run, result) for result in results]
                seconds = {r.variant: (r.program, min(r.timing.samples)) for r in timed if r.timing}
                peer_times = list(peers.measure_case(run, timed)) if peers else []
                yield CaseResults(timed, list(confirm_anomalies(run, seconds)), peer_times)


def run_or_resume(
    journal: Journal[CaseResults],
    worker: Worker,
    cases: Sequence[Case],
    variants: Sequence[Variant],
    sampling_budget: SamplingBudget | None,
    peers: Peers | None,
) -> Iterator[CaseResults]:
    """Call `run_suite`, reusing the results that an interrupted command saved in `journal`."""
    work = functools.partial(
        run_suite, worker, variants=variants, sampling_budget=sampling_budget, peers=peers
    )
    return resume_from_journal(
        journal, [worker], cases, variants, (sampling_budget, peers and peers.versions), work
    )
