"""The client side of a worker process. A crash or a hang of the worker raises an exception."""

import contextlib
import itertools
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

from tvmbench.ipc.server import Request
from tvmbench.ipc.watchdog import Watchdog
from tvmbench.model.failures import (
    RESOURCE_EXHAUSTION,
    Crash,
    Hang,
    IllegalInstruction,
    WorkerFailure,
)
from tvmbench.model.messages import Progress

_log_numbers = itertools.count()
Served_co = TypeVar("Served_co", covariant=True)
Returned = TypeVar("Returned")


class _Proxy:
    """Converts each method call to a `Request`, and passes it to `handle`."""

    def __init__(self, handle: Callable[[Request], Any]) -> None:
        self._handle = handle

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self._handle(Request(method, arguments, keywords))


def _record_request(factory: Callable[[Any], object]) -> Request:
    return cast(Request, factory(_Proxy(lambda request: request)))


class WorkerProcess(Generic[Served_co]):
    """A process that serves one object, whose protocol is the type parameter.

    `stop` terminates the process, and returns its exit status or its negated signal number.
    """

    def __init__(
        self, pid: int, connection: Connection, stop: Callable[[], int], log: Path, timeout: float
    ) -> None:
        self.pid = pid
        self._connection, self._stop, self._log, self._timeout = connection, stop, log, timeout
        self._lock = threading.RLock()
        self.extra_timeout = 0.0
        """The seconds that are added to each call's timeout. Forked children inherit the value."""
        self._child_pids: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> int | None:
        with self._lock, contextlib.closing(self._connection), contextlib.suppress(WorkerFailure):
            return None if self._connection.closed else self._stop()
        return None

    def pause(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)

    def resume(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def extend_timeout(self, seconds: float) -> None:
        """Increase `extra_timeout` to at least `seconds`."""
        self.extra_timeout = max(self.extra_timeout, seconds)

    @property
    def call(self) -> Served_co:
        """A proxy for the served object, whose methods run in the worker."""
        return self.call_with_progress(None)

    def call_with_progress(self, progress: Callable[[Any], object] | None) -> Served_co:
        """Return a proxy like `call` that passes each `report_progress` value to `progress`."""
        proxy = _Proxy(lambda request: self._send_request(("call", request), progress=progress))
        return cast(Served_co, proxy)

    def replace_served_object(
        self, factory: Callable[[Served_co], Returned]
    ) -> "WorkerProcess[Returned]":
        """Make this process serve the result of `factory`, which must be a single method call."""
        self._send_request(("become", _record_request(factory)))
        return cast("WorkerProcess[Returned]", self)

    def fork(
        self, factory: Callable[[Served_co], Returned], timeout: float | None = None
    ) -> "WorkerProcess[Returned]":
        """Fork a child that serves the result of `factory`, which must be a single method call."""
        return self._fork(_record_request(factory), timeout)

    def copy(self, timeout: float | None = None) -> "WorkerProcess[Served_co]":
        """Fork a child that serves a copy of the same object."""
        return self._fork(None, timeout)

    def _fork(self, request: Request | None, timeout: float | None) -> "WorkerProcess[Any]":
        parent_connection, child_connection = Pipe()
        log = self._log.with_name(f"worker{next(_log_numbers)}.log")
        try:
            with child_connection:
                pid = self._send_request(
                    ("fork", request, str(log)), handle=child_connection.fileno()
                )
        except WorkerFailure as failure:
            raise WorkerFailure(f"can't start a worker: {failure}", by_tvm=False) from None
        self._child_pids.add(pid)
        child = WorkerProcess[Any](
            pid, parent_connection, lambda: self._reap_child(pid), log, timeout or self._timeout
        )
        child.extend_timeout(self.extra_timeout)
        try:
            child._send_request(None)
        except Exception:
            child.close()
            raise
        return child

    def _reap_child(self, pid: int) -> int:
        self._child_pids.discard(pid)
        return cast(int, self._send_request(("reap", pid)))

    def _get_timeout(self) -> float:
        return self._timeout + self.extra_timeout

    def _send_request(
        self,
        request: tuple[Any, ...] | None,
        handle: int | None = None,
        progress: Callable[[Any], object] | None = None,
    ) -> Any:
        with self._lock:
            try:
                if request:
                    self._connection.send(request)
                if handle is not None:
                    send_handle(self._connection, handle, 0)
                response = self._receive_response(progress)
            except (EOFError, OSError):
                raise self._diagnose_exit() from None
        if isinstance(response, Exception):
            raise response
        return response

    def _receive_response(self, progress: Callable[[Any], object] | None) -> Any:
        """Wait for the response to a request. If the process hangs or stalls, kill it and raise."""
        watchdog = Watchdog(self.pid, self._get_timeout, self._child_pids)
        while True:
            if self._connection.poll(watchdog.seconds_until_sample):
                response = self._connection.recv()
                if not isinstance(response, Progress):
                    return response
                if progress:
                    progress(response.value)
            try:
                if watchdog.has_expired():
                    raise Hang.from_timeout(f"in {round(self._get_timeout(), 1):g} s")
            except WorkerFailure:
                watchdog.kill_descendants()
                self.close()
                raise

    def _diagnose_exit(self) -> WorkerFailure:
        status = self.close()
        log_text = self._log.read_text(errors="replace") if self._log.exists() else ""
        evidence = [line.strip()[:200] for line in log_text.splitlines()[-6:]]
        if status is None or status == -signal.SIGKILL:
            message = "the worker was killed, perhaps for lack of memory"
            return WorkerFailure(message, evidence, by_tvm=False)
        if RESOURCE_EXHAUSTION.search(log_text):
            return WorkerFailure("the worker ran out of memory or disk", evidence, by_tvm=False)
        if status < 0:
            crash = IllegalInstruction if status == -signal.SIGILL else Crash
            return crash(f"crashed with {signal.Signals(-status).name}", evidence)
        return Crash(f"exited with status {status}", evidence)
