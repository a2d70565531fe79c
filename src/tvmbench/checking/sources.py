"""The worker processes that build and store a case's IRModule, one per TVM installation."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping

from tvmbench.case.locate import locate_error
from tvmbench.environments.tvm_worker import Worker
from tvmbench.ipc.once import Once
from tvmbench.ipc.process import WorkerProcess
from tvmbench.ipc.protocols import HoldsModule
from tvmbench.model.case import Case
from tvmbench.model.errors import InvalidCase
from tvmbench.model.failures import WorkerFailure


class SourceProcesses:
    """Builds a case's module lazily, once for each TVM. Thread-safe."""

    def __init__(
        self, case: Case, weights: Callable[[], Mapping[str, str]], directory: str
    ) -> None:
        self._case, self._weights, self._directory = case, weights, directory
        self._once, self._processes = Once(), contextlib.ExitStack()

    def close(self) -> None:
        self._processes.close()
        self._once = Once()

    def get_process(self, worker: Worker) -> WorkerProcess[HoldsModule]:
        return self._once(worker, lambda: self._start(worker))

    def _start(self, worker: Worker) -> WorkerProcess[HoldsModule]:
        case, weights, directory = (
            self._case,
            self._weights(),
            tempfile.mkdtemp(dir=self._directory),
        )
        try:
            process = worker.fork(lambda root: root.build_source_module(case, weights, directory))
        except InvalidCase as error:  # not fatal: the case may be valid with another TVM
            raise WorkerFailure(
                str(locate_error(error, case.file, case.table)), by_tvm=False
            ) from None
        return self._processes.enter_context(process)
