"""Replays a report's code on the running TVM.

Files that `import --run` has generated in users' repositories call `module_at` and `passes_at`, so
their names, their signatures and this module's path must not change.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tvmbench.ipc.server import convert_to_failure
from tvmbench.model.captured import Event
from tvmbench.tvm_api import core
from tvmbench.worker.build.user_module import with_entry
from tvmbench.worker.capture.module_tracking import ModuleState
from tvmbench.worker.capture.programs import list_defined_modules, resolve_entry
from tvmbench.worker.capture.script_run import ScriptRun


@functools.cache
def _replay_until(file: Path, event: Event) -> ModuleState:
    # Run in a separate thread: the script's thread pools exit with that thread, before any fork.
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(ScriptRun, file, event).result()
    states = list_defined_modules(run) if not event[0] else run.tracker.states
    state = next((candidate for candidate in states if candidate.event == event), None)
    if state is None:  # the frontend of this TVM may have failed before the event
        state = next((x for x in reversed(states) if x.root is None and x.error), None)
    if state is None or not run.is_valid:
        cause = next(iter(run.faults[::-1]), f"the script does not reach line {event[0]}")
        raise RuntimeError(f"{file.name}: {cause}")
    return state


def module_at(file: Path, event: Event, entry: str = "main") -> core.IRModule:
    """Return the module that the script `file` passes to TVM at `event`, before any pass."""
    state = _replay_until(file, event)
    if state.error:
        raise (
            state.error if state.root is not None else convert_to_failure(state.error, by_tvm=True)
        )
    state.entry = entry
    return with_entry(resolve_entry(state).root, entry)


def passes_at(file: Path, event: Event) -> Callable[[core.IRModule], core.IRModule]:
    """Return a function that applies the passes which `file` has applied by `event`."""
    steps = _replay_until(file, event).steps
    return lambda module: functools.reduce(
        lambda result, step: step.transform(result), steps, module
    )
