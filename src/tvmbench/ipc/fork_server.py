"""Starts a root worker process, which imports a library and then only forks children."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Generic, Self

from tvmbench.ipc.process import Returned, Served_co, WorkerProcess
from tvmbench.ipc.scripts import build_script_command, isolate_variables, run_with_watchdog
from tvmbench.model.errors import UsageError
from tvmbench.model.messages import Environment

_STARTUP_TIMEOUT = 300.0
# Limit BLAS to one thread, because forking is only safe in a single-threaded process.
_WORKER_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


class ForkServer(Generic[Served_co]):
    """A process that imports `library` in the background, then serves remote method calls.

    The calls go to the object `ROOT` in the module named `root`.
    """

    def __init__(self, environment: Environment, timeout: float, library: str, root: str) -> None:
        self._environment, self.timeout = environment, timeout
        self._scratch = tempfile.TemporaryDirectory(prefix="tvmbench-", ignore_cleanup_errors=True)
        self.scratch_directory = Path(self._scratch.name)
        parent_connection, child_connection = Pipe()
        script = Path(__file__).with_name("bootstrap.py")
        self._variables = isolate_variables(environment, os.environ) | _WORKER_VARIABLES
        log = self.scratch_directory / "worker.log"
        with child_connection, log.open("wb") as output:
            try:
                self._process = subprocess.Popen(
                    [
                        environment.python,
                        script,
                        str(child_connection.fileno()),
                        self.scratch_directory,
                        library,
                        root,
                        *environment.path,
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=self._variables,
                    pass_fds=[child_connection.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(f"can't run {environment.python}: {error.strerror}") from None
        self._root = WorkerProcess[Served_co](
            self._process.pid, parent_connection, self._stop, log, _STARTUP_TIMEOUT
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self) -> int:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()

    def close(self) -> None:
        self._stop()
        self._root.close()
        self._scratch.cleanup()

    def fork(self, factory: Callable[[Served_co], Returned]) -> WorkerProcess[Returned]:
        return self._root.fork(factory, self.timeout)

    def call_in_child(
        self,
        call: Callable[[Served_co], Returned],
        progress: Callable[[Any], object] | None = None,
    ) -> Returned:
        """Return `call(root)`, run in a temporary child to isolate crashes and GPU driver state."""
        with self._root.copy(self.timeout) as child:
            return call(child.call_with_progress(progress))

    def run_script(self, file: Path) -> subprocess.CompletedProcess[str]:
        """Run the Python script `file` in a new process, with the worker's environment."""
        command, variables = build_script_command(
            self._environment, [str(file.absolute())], self._variables
        )
        return run_with_watchdog(command, variables, self.scratch_directory, self.timeout)
