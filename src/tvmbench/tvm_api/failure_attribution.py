"""Attributes an exception to TVM, to the harness or to user code, from its traceback."""

import contextlib
import mmap
import traceback
from collections.abc import Generator
from pathlib import Path

import tvm_ffi

from tvmbench.ipc.server import convert_to_failure
from tvmbench.model.case import MAX_TENSOR_BYTES
from tvmbench.model.failures import (
    RESOURCE_EXHAUSTION,
    MissingApi,
    MissingName,
    RejectedScheduleStep,
    RetiredFeature,
    WorkerFailure,
)

# An exception that passes through TVM's C++ keeps its class only if the class is registered.
for _error_class in (MissingName, RetiredFeature, WorkerFailure):
    tvm_ffi.register_error(_error_class)


def _is_resource_exhaustion(error: Exception) -> bool:
    """Return whether `error` means that the machine is out of memory or disk space.

    An allocation failure counts only if `MAX_TENSOR_BYTES` can't be allocated either.
    """
    if isinstance(error, MemoryError) or "bad_alloc" in str(error):
        try:
            mmap.mmap(-1, MAX_TENSOR_BYTES, mmap.MAP_PRIVATE).close()
        except OSError:
            return True
        return False
    return bool(RESOURCE_EXHAUSTION.search(str(error)))


@contextlib.contextmanager
def attribute_failures(user_file: str | None = None) -> Generator[None]:
    """Convert an exception raised inside TVM to a `WorkerFailure`.

    An exception raised by tvmbench or by `user_file` propagates unchanged.
    """
    try:
        yield
    except WorkerFailure:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        # An exception in a module's `__getattr__` is attributed to the caller.
        files = [frame.filename for frame in frames if frame.name != "__getattr__"]
        # An invalid index into a TVM container is also attributed to the caller.
        files = [file for file in files if not file.endswith("tvm_ffi/container.py")]
        package = Path(__file__).parents[1]
        is_in_harness = Path(files[-1]).is_relative_to(package)
        is_in_rules = any(Path(file).is_relative_to(package / "tuned") for file in files)
        if is_in_harness or files[-1] == user_file or _is_resource_exhaustion(error):
            raise
        if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("tvm"):
            raise convert_to_failure(error, by_tvm=False, kind=MissingApi) from None
        is_api_change = isinstance(error, TypeError | AttributeError)
        if is_api_change and any(file.endswith("tvm_api/gradient_operators.py") for file in files):
            raise convert_to_failure(error, by_tvm=False, kind=MissingApi) from None
        # `tuned` calls TVM's legalisation to constant-fold weights. Attribute errors in it to TVM.
        if is_in_rules and not any("transform/legalize_ops/" in file for file in files):
            kind = MissingApi if is_api_change else RejectedScheduleStep
            raise convert_to_failure(error, by_tvm=False, kind=kind) from None
        raise convert_to_failure(error, by_tvm=True) from None
