"""Alternates samples with a partner process on the same CPUs, without involving the harness."""

import os
import resource
import select
import signal
import time
from collections.abc import Callable

from tvmbench.model.messages import InterleavingPlan

# A sample whose CPU time is below this fraction of threads x wall-clock time was preempted.
_MIN_CPU_SHARE = 0.85
# In a sample this long, idle pool threads may sleep, so the CPU time test assumes one thread.
_LONG_CALL_SECONDS = 0.05


def sample_unless_preempted(sample: Callable[[], float], threads: int) -> float | None:
    """Return the result of `sample`, or None if another process preempted one of its threads."""
    before = resource.getrusage(resource.RUSAGE_SELF)
    wall, processor = time.perf_counter(), time.process_time()
    seconds = sample()
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    after = resource.getrusage(resource.RUSAGE_SELF)
    waited_voluntarily = after.ru_nvcsw > before.ru_nvcsw and after.ru_nivcsw == before.ru_nivcsw
    busy_threads = threads if wall < _LONG_CALL_SECONDS else 1
    return (
        seconds if waited_voluntarily or processor >= _MIN_CPU_SHARE * busy_threads * wall else None
    )


def sample_interleaved(
    interleaving: InterleavingPlan, sample: Callable[[], float], threads: int
) -> list[float | None]:
    """Alternate samples with the partner. Raise `ProcessLookupError` if the partner has exited."""
    inbox, outbox = (os.open(path, os.O_RDWR) for path in (interleaving.inbox, interleaving.outbox))

    def wait_for_partner() -> None:
        while not select.select([inbox], [], [], 0.2)[0]:
            os.kill(interleaving.partner_pid, 0)
        os.read(inbox, 1)

    def notify_partner() -> None:
        os.write(outbox, b".")

    if not interleaving.runs_first:
        notify_partner()
    samples = []
    for _ in range(interleaving.count):
        wait_for_partner()
        if threads > 1:  # the partner's idle threads would spin during this sample
            os.kill(interleaving.partner_pid, signal.SIGSTOP)
        os.sched_yield()  # lets the partner block on its pipe
        samples.append(sample_unless_preempted(sample, threads))
        os.kill(interleaving.partner_pid, signal.SIGCONT)
        notify_partner()
    if interleaving.runs_first:
        wait_for_partner()  # replying to the harness would disturb the partner's last sample
    return samples
