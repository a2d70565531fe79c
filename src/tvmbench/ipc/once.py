"""A thread-safe cache that computes each value once."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Once:
    """Computes each key's value, or raises its exception, once for all threads."""

    def __init__(self) -> None:
        self._futures: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, key: Hashable, compute: Callable[[], T]) -> T:
        new_future: Future[T] = Future()
        with self._lock:
            future: Future[T] = self._futures.setdefault(key, new_future)
        if future is new_future:
            try:
                new_future.set_result(compute())
            except BaseException as error:
                new_future.set_exception(error)
        return future.result()
