"""Defers the import of optional and slow modules in a worker."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Generator
from typing import Any

from tvmbench.model.failures import SlowImport
from tvmbench.model.messages import EXTRAS_DIRECTORY_VARIABLE

TENSOR_INTRINSICS = "tvm.s_tir.tensor_intrin"


def import_with_fallback(name: str) -> Any:
    """Import the module `name`. If it is missing, append the harness's packages to `sys.path`."""
    if EXTRAS_DIRECTORY_VARIABLE in os.environ and not importlib.util.find_spec(name):
        sys.path.append(os.environ[EXTRAS_DIRECTORY_VARIABLE])
    return importlib.import_module(name)


class _ImportBlocker:
    """A meta path finder that fails the import of `TENSOR_INTRINSICS`."""

    has_blocked = False

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == TENSOR_INTRINSICS:
            self.has_blocked = True
            raise ImportError(name)


@contextlib.contextmanager
def block_slow_imports() -> Generator[None]:
    """Raise `SlowImport` if TVM tries to import its tensor intrinsics inside the context.

    dlight imports all of them when it schedules a large float16 or int8 matrix product.
    """
    sys.meta_path.insert(0, blocker := _ImportBlocker())
    try:
        yield
    finally:
        sys.meta_path.remove(blocker)
        if blocker.has_blocked:  # even if TVM caught or replaced the ImportError
            raise SlowImport(TENSOR_INTRINSICS, by_tvm=False)
