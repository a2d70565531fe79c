"""Runs a report's script with TVM's real compiler and runtime, to find out whether it fails."""

import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from tvmbench.model.script_trace import RunMode
from tvmbench.worker.capture.module_tracking import StopScript
from tvmbench.worker.capture.script_run import ScriptRun, is_missing_name

_TVM_PACKAGES = {"tvm", "tvm_ffi", "tvm_tirx"}


class ScriptExecution(ScriptRun):
    """Stops at the first failed assertion or TVM error, and stores its description in `failure`."""

    def __init__(self, file: Path) -> None:
        self.failure: str | None = None
        super().__init__(file, mode=RunMode.EXECUTE)

    def _try_run(self, run: Callable[[], object], affects_program: bool) -> bool:
        fixtures = run.keywords.values() if isinstance(run, functools.partial) else ()
        if any(isinstance(fixture, mock.MagicMock) for fixture in fixtures):
            return False
        return super()._try_run(run, affects_program)

    def _handle_error(
        self, error: BaseException, affects_program: bool, checkpoint: tuple[int, int]
    ) -> None:
        if self._is_failure(error):
            self.failure = self._describe_error(error)
            raise StopScript from None

    def _is_failure(self, error: BaseException) -> bool:
        """Return False if `error` only shows that the script is incomplete, as NameError does."""
        if isinstance(error, SystemExit):
            return bool(error.code)
        if is_missing_name(error):
            return False
        frames = traceback.extract_tb(error.__traceback__)
        is_explicit = frames[-1].filename == self._script and "raise " in (frames[-1].line or "")
        packages = {
            frame.f_globals.get("__name__", "").partition(".")[0]
            for frame, _ in traceback.walk_tb(error.__traceback__)
        }
        is_assertion = isinstance(error, AssertionError) or type(error).__name__ == "Failed"
        return is_assertion or is_explicit or bool(packages & _TVM_PACKAGES)
