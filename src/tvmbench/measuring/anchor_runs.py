"""Starts the TVMs of a history's anchors, and compiles cases on them.

An anchor is an already measured commit against which a new commit is timed.
"""

import contextlib
from collections.abc import Callable

from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.installs import find_environment
from tvmbench.environments.source_builds import CommitUnavailable
from tvmbench.environments.tvm_worker import Worker
from tvmbench.model.errors import InvalidCase, SetupError, UsageError
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.variant import Variant


class AnchorRuns:
    """The workers of the anchor commits. Each keeps only its most recent case open."""

    def __init__(self, get_spec: Callable[[str], str]) -> None:
        self._get_spec, self._workers = get_spec, dict[str, Worker | None]()
        self._runs: dict[str, CaseRun] = {}

    def close(self) -> None:
        for worker in filter(None, self._workers.values()):
            worker.close()

    def get_worker(self, commit: str) -> Worker | None:
        """Return the worker for `commit`, or None if its TVM is unavailable or does not start."""
        if commit not in self._workers:
            self._workers[commit] = None
            with (
                contextlib.suppress(CommitUnavailable, SetupError, UsageError),
                contextlib.ExitStack() as cleanup,
            ):
                environment = find_environment(self._get_spec(commit))
                worker = cleanup.enter_context(Worker(environment))
                _ = worker.installation
                cleanup.pop_all()
                self._workers[commit] = worker
        return self._workers[commit]

    def get_run(self, commit: str, new: CaseRun) -> CaseRun:
        """Return the case of `new` on the TVM of `commit`."""
        if not (worker := self.get_worker(commit)):
            raise CommitUnavailable(f"no TVM for {commit}")
        if commit not in self._runs or self._runs[commit].oracle is not new.oracle:
            if commit in self._runs:
                self._runs[commit].close()
            self._runs[commit] = CaseRun(worker, new.case, new.oracle)
        return self._runs[commit]

    def can_compile(self, commit: str, new: CaseRun, variant: Variant) -> bool:
        """Return whether the TVM of `commit` compiles `variant` of the case of `new`."""
        with contextlib.suppress(CommitUnavailable, WorkerFailure, InvalidCase):
            return bool(self.get_run(commit, new).builds.get_build(variant))
        return False
