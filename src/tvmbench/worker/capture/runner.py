"""Imports a script's libraries once, so that each run of the script can fork this process.

`fatal` lists the TVM calls that crashed or hung in a previous run, and are not executed again.
"""

from collections.abc import Collection
from pathlib import Path

from tvmbench.model.captured import Capture, Event
from tvmbench.model.script_trace import RunMode, ScriptTrace
from tvmbench.worker.capture.describing import capture_script
from tvmbench.worker.capture.execution import ScriptExecution
from tvmbench.worker.capture.script_run import ScriptRun, import_libraries


class ScriptRunner:
    def __init__(self, file: str) -> None:
        self._file = Path(file)
        import_libraries(self._file.read_text(encoding="utf-8"))

    def capture(self, fatal: Collection[Event]) -> Capture:
        return capture_script(str(self._file), fatal)

    def trace(self, mode: RunMode, fatal: Collection[Event]) -> ScriptTrace:
        if mode is not RunMode.EXECUTE:
            return ScriptRun(self._file, fatal=fatal, mode=mode).trace
        execution = ScriptExecution(self._file)
        return ScriptTrace({}, execution.trace.comparisons, execution.failure)
