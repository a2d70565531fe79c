"""The exceptions that a call to a worker process can raise."""

import re
from collections.abc import Sequence

from tvmbench.model.result import Fault

RESOURCE_EXHAUSTION = re.compile(
    r"bad_alloc|out[ _]of[ _]memory|Cannot allocate memory|No space left", re.I
)
"""Matches out-of-memory and disk-full messages, which do not count as defects of TVM."""


class WorkerFailure(Exception):
    """A failed call to a worker. `by_tvm` is false if the harness or the machine caused it."""

    kind = Fault.RAISED

    def __init__(self, message: str, evidence: Sequence[str] = (), by_tvm: bool = True) -> None:
        super().__init__(message, evidence, by_tvm)
        self.message, self.evidence, self.by_tvm = message, tuple(evidence), by_tvm

    def __str__(self) -> str:
        return self.message


class Crash(WorkerFailure):
    """The worker process terminated during a call."""

    kind = Fault.CRASH


class IllegalInstruction(Crash):
    """The worker process was terminated by SIGILL."""


class Hang(WorkerFailure):
    """A call exceeded its timeout."""

    kind = Fault.HANG

    @classmethod
    def from_timeout(cls, timeout_text: str) -> "Hang":
        advice = "if it is only slow, raise --timeout (in pytest, --tvm-timeout)"
        return cls(f"did not finish {timeout_text}", [advice])


class RejectedScheduleStep(WorkerFailure):
    """TVM raised an exception in a call from the `tuned` package.

    The defect may be in TVM or in `tuned`, so the result has `Status.ERROR`, not `Status.FAIL`.
    """


class SlowImport(WorkerFailure):
    """TVM tried to import its tensor intrinsics, which takes about 30 s.

    The caller imports them once in the parent process, and then retries in a new fork.
    """


class DeviceLost(WorkerFailure):
    """An RPC server terminated during a session."""


class Unsupported(WorkerFailure):
    """A peer library can't express this graph."""


class MissingApi(WorkerFailure):
    """This TVM lacks an API that tvmbench needs. That does not count as a defect of TVM."""


class RetiredFeature(WorkerFailure):
    """The variant needs a feature that was removed from this TVM, and is skipped."""

    def __init__(self, message: str, evidence: Sequence[str] = (), by_tvm: bool = False) -> None:
        super().__init__(message, evidence, by_tvm)


class MissingName(AttributeError):
    """None of the TVM modules that `tvm_api` searches defines the requested name."""
