"""Holds the result source of the commit that ASV is measuring."""

import atexit
import contextlib
import os
from collections.abc import Generator
from typing import Protocol

from tvmbench.measuring.session import Session
from tvmbench.measuring.timing import SamplingBudget
from tvmbench.model.case import Case
from tvmbench.model.result import Result
from tvmbench.model.variant import Variant

SAMPLING_BUDGET = SamplingBudget(min_samples=10)
"""ASV's significance test needs at least 10 samples to flag a change."""
SELF_TIMELINE_VARIABLE = "TVMBENCH_OWN_TIMELINE"
"""The environment variable that is set when ASV measures commits of tvmbench, not of TVM."""
COMMIT_TVM_VARIABLE = "TVMBENCH_COMMIT_TVM"
"""The environment variable that passes the commit's `--tvm` value to a benchmark subprocess."""


class ResultSource(Protocol):
    """Supplies results to ASV benchmarks."""

    def get_result(
        self, case: Case, variant: Variant, sampling_budget: SamplingBudget | None = None
    ) -> Result: ...

    def close(self) -> None: ...


_sources: list[ResultSource] = []
missing_causes: set[str] = set()
"""The causes of the missing and unverified values in the current ASV command."""


@contextlib.contextmanager
def use_source(source: ResultSource) -> Generator[None]:
    """Make `source` the current source inside the context, and close it afterwards."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.pop().close()


def get_source() -> ResultSource:
    """Return the current source. In a benchmark subprocess, create a session on first use."""
    if not _sources:
        _sources.append(Session(os.environ.get(COMMIT_TVM_VARIABLE)))
        atexit.register(_sources[0].close)
    return _sources[-1]
