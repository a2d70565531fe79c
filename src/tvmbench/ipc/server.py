"""The server side of a worker process: it dispatches calls to one object, and forks children.

Forking is safe after importing TVM and after compiling, but not after running a parallel kernel.
So the fork server only forks, its children only compile, and their children run programs.
"""

import contextlib
import inspect
import os
import re
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tvmbench.model.errors import InvalidCase
from tvmbench.model.failures import MissingApi, MissingName, WorkerFailure
from tvmbench.model.messages import Progress

# Stripped from tracebacks, so that reports have no local paths and match across machines.
_INSTALL_PREFIX = re.compile(r".*/(?=tvm(_ffi|_tirx|bench)?/)")


class Request(NamedTuple):
    """A call of one of the served object's methods."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def is_missing_api(error: BaseException) -> bool:
    """Return whether `error` reports a missing TVM module, or a missing attribute of one."""
    if isinstance(error, ImportError):
        return str(error.name).startswith("tvm")
    owner = getattr(error, "obj", None)
    in_tvm_module = inspect.ismodule(owner) and owner.__name__.startswith("tvm")
    return isinstance(error, MissingName) or (isinstance(error, AttributeError) and in_tvm_module)


def convert_to_failure(
    error: BaseException, by_tvm: bool, kind: type[WorkerFailure] = WorkerFailure
) -> WorkerFailure:
    """Convert an exception to a `WorkerFailure`, with its last frames as evidence."""
    if not by_tvm and is_missing_api(error):
        message = str(error).partition(" (/")[0]  # an ImportError ends with a file's path
        return MissingApi(message.partition("\n")[0], (), by_tvm=False)
    first, *rest = f"{type(error).__name__}: {error}".strip().splitlines()
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    locations = [f"at {_INSTALL_PREFIX.sub('', f.filename)}:{f.lineno} in {f.name}" for f in frames]
    return kind(first[:500], [*(line[:200] for line in rest[:8]), *locations], by_tvm)


def _dispatch_request(target: Any, request: Request) -> Any:
    """Call the requested method of `target`. Return its result, or the exception for the client."""
    try:
        return getattr(target, request.method)(*request.arguments, **request.keywords)
    except (WorkerFailure, InvalidCase) as error:
        return error
    except Exception as error:
        return convert_to_failure(error, by_tvm=False)


_connection: Connection | None = None


def report_progress(value: Any) -> None:
    """Send `value` to the client's progress callback while a method is running."""
    if _connection:
        _connection.send(Progress(value))


def serve(connection: Connection, target: Any) -> None:
    """Handle requests for `target` until the client closes `connection`."""
    global _connection
    _connection = connection
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            match connection.recv():
                case "call", request:
                    connection.send(_dispatch_request(target, request))
                case "become", request:
                    successor = _dispatch_request(target, request)
                    failed = isinstance(successor, Exception)
                    target = target if failed else successor
                    connection.send(successor if failed else None)
                case "fork", request, log:
                    handle = recv_handle(connection)
                    if not (child := os.fork()):
                        connection.close()
                        _serve_as_child(Connection(handle), target, request, log)
                    os.close(handle)
                    connection.send(child)
                case "reap", child:
                    os.kill(child, signal.SIGKILL)
                    connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _serve_as_child(
    connection: Connection, parent: Any, request: Request | None, log: str
) -> NoReturn:
    """Serve the result of `request` on `parent`, or `parent` itself if `request` is None.

    If `parent` has a method `launch_<request.method>`, that method receives the server loop as a
    callback, so that it can run the loop in another context, such as on a new heap.
    """
    global _connection
    _connection = connection  # the request itself may report progress

    def start() -> None:
        target = _dispatch_request(parent, request) if request else parent
        if isinstance(target, Exception):
            connection.send(target)
        else:
            connection.send(None)
            serve(connection, target)

    try:
        with Path(log).open("wb") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
            os.dup2(file.fileno(), sys.stderr.fileno())
        if request and (launch := getattr(parent, f"launch_{request.method}", None)):
            launch(start, *request.arguments, **request.keywords)
        else:
            start()
    except Exception as error:
        connection.send(convert_to_failure(error, by_tvm=False))
    finally:
        os._exit(0)
