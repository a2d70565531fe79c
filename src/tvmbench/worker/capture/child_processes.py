"""Runs a script's `multiprocessing` targets in-process, so that their TVM calls are captured."""

import concurrent.futures
import contextlib
import multiprocessing.process
import types
from collections.abc import Callable
from typing import Any
from unittest import mock


def inline_child_processes(
    stack: contextlib.ExitStack, run_isolated: Callable[[Callable[[], object]], bool]
) -> None:
    """Patch `Process.start` to call `run_isolated(process.run)`, until `stack` closes.

    `run_isolated` returns whether the call succeeded. `ProcessPoolExecutor` becomes a thread pool.
    """
    process_class = multiprocessing.process.BaseProcess
    original_start = process_class.start

    def start(process: Any) -> None:
        if getattr(process._target, "__module__", None) == "multiprocessing.pool":
            original_start(process)  # a pool's worker loop never returns
            return
        exit_code = 0 if run_isolated(process.run) else 1
        process._popen = types.SimpleNamespace(
            **dict.fromkeys(("poll", "wait"), lambda *_: exit_code),
            **dict.fromkeys(("terminate", "kill", "close"), lambda: None),
            pid=0,
        )
        process._sentinel = None

    def make_executor(*_: Any, **options: Any) -> concurrent.futures.Executor:
        initializer, arguments = options.get("initializer"), options.get("initargs", ())
        return concurrent.futures.ThreadPoolExecutor(1, "", initializer, arguments)

    stack.enter_context(mock.patch.object(process_class, "start", start))
    stack.enter_context(mock.patch.object(concurrent.futures, "ProcessPoolExecutor", make_executor))
