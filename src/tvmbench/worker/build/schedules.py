"""Track the user's schedules, in order to recover each function's unscheduled form."""

import contextlib
import traceback
from collections.abc import Generator
from typing import Any
from unittest import mock

import tvm_ffi
from tvm import s_tir

from tvmbench.ipc.server import convert_to_failure
from tvmbench.model.failures import RejectedScheduleStep
from tvmbench.tvm_api import core
from tvmbench.tvm_api.launches import get_prim_funcs
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.sizes import get_dimensions
from tvmbench.tvm_api.tir_reading import get_parameter_buffer

# The exception class of a failed ICHECK, up to 0.27 and after it.
_CHECK_ERRORS = "InternalError", "RuntimeError"


def is_schedule_error(error: BaseException) -> bool:
    """Return whether `error` is a `ScheduleError` or a failed ICHECK in a schedule primitive."""
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    is_tvm_error = isinstance(error, s_tir.ScheduleError) or type(error).__name__ in _CHECK_ERRORS
    return is_tvm_error and any(file.endswith("schedule/schedule.py") for file in files)


def _get_parameter_shapes(function: tirx.PrimFunc) -> list[Any]:
    buffers = (get_parameter_buffer(function, parameter) for parameter in function.params)
    return [None if buffer is None else get_dimensions(buffer) for buffer in buffers]


class ScheduleTracker:
    """Records each `Schedule` that is created inside `track`, with its original module."""

    def __init__(self) -> None:
        self._schedules: list[tuple[s_tir.Schedule, core.IRModule]] = []

    @contextlib.contextmanager
    def track(self) -> Generator[None]:
        """Record schedules, and convert their errors to `WorkerFailure`.

        A failed ICHECK is attributed to TVM. A `ScheduleError` becomes a `RejectedScheduleStep`.
        """
        original_init, original_copy = s_tir.Schedule.__init__, s_tir.Schedule.copy

        def init_schedule(schedule: s_tir.Schedule, *args: Any, **kwargs: Any) -> None:
            original_init(schedule, *args, **kwargs)
            self._schedules.append((schedule, schedule.mod.clone()))

        def copy_schedule(schedule: s_tir.Schedule) -> s_tir.Schedule:
            copied = original_copy(schedule)
            origins = (
                original_module
                for tracked, original_module in self._schedules
                if tracked.same_as(schedule)
            )
            self._schedules.append((copied, next(origins, schedule.mod.clone())))
            return copied

        try:
            with mock.patch.multiple(s_tir.Schedule, __init__=init_schedule, copy=copy_schedule):
                yield
        except s_tir.ScheduleError as error:
            raise convert_to_failure(error, by_tvm=False, kind=RejectedScheduleStep) from None
        except Exception as error:
            if is_schedule_error(error):
                raise convert_to_failure(error, by_tvm=True) from None
            raise

    def has_changed(self, function: tirx.PrimFunc) -> bool:
        return not self.get_unscheduled(function).body.same_as(function.body)

    def get_unscheduled(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        """Undo the recorded schedules of `function`, except those that changed a parameter's shape.

        Only bodies are compared, because attributes may have been added after scheduling.
        """
        for schedule, original_module in reversed(self._schedules):
            for name, scheduled in get_prim_funcs(schedule.mod).items():
                if tvm_ffi.structural_equal(scheduled.body, function.body, map_free_vars=True):
                    original = original_module[name]
                    if _get_parameter_shapes(original) == _get_parameter_shapes(function):
                        function = original
                        break
        return function
