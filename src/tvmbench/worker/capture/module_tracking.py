"""Identifies a running script's modules, and reports their passes to a `PassTracker`."""

import sys
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi

from tvmbench.model.captured import Event
from tvmbench.model.pass_tracking import AppliedPass, PassHistory, PassTracker
from tvmbench.model.script_trace import CallId
from tvmbench.tvm_api import core
from tvmbench.tvm_api.target_scope import get_current_target
from tvmbench.worker.build.user_module import as_module
from tvmbench.worker.capture.converters import Conversion


class StopScript(BaseException):
    """Raised to end a script early. It is not an `Exception`, so scripts rarely catch it."""


def get_script_line(script: str) -> int:
    """Return the line of the innermost stack frame in the file `script`, or 0 if it has none."""
    frames = traceback.walk_stack(sys._getframe())
    return next((line for frame, line in frames if frame.f_code.co_filename == script), 0)


@dataclass(eq=False)
class ModuleState(PassHistory):
    """A module at one event of the script, with its origin and the passes applied so far."""

    event: Event
    root: core.IRModule | None
    """The module before any pass. None if the frontend failed."""
    result: core.IRModule | None = None
    model: Any = None
    examples: Any = None
    """The example inputs of a PyTorch model."""
    frontend: Mapping[str, Any] = field(default_factory=dict)
    error: Exception | None = None
    """The exception that the frontend or the schedule raised."""
    contexts: tuple[Any, ...] = ()
    target: Any = None
    is_compiled: bool = False
    unsupported_reason: str | None = None
    """Describes a compile option that a case cannot express."""
    entry: str | None = None
    arguments: Sequence[Any] | None = None
    call_ids: tuple[CallId, ...] = ()
    conversion: Conversion | None = None


class ModuleTracker(PassTracker[ModuleState]):
    def __init__(self, script: str, until: Event | None) -> None:
        """Track the calls made from the file `script`, and stop it at the event `until`."""
        super().__init__()
        self._script, self._until = script, until
        self._calls: Counter[tuple[int, bool]] = Counter()
        self._registered: list[tuple[Any, int, ModuleState]] = []

    def create_event(self, is_conversion: bool = False) -> Event:
        line = get_script_line(self._script)
        self._calls[line, is_conversion] += 1
        count = self._calls[line, is_conversion]
        return line, -count if is_conversion else count - 1

    def add_state(self, state: ModuleState) -> ModuleState:
        super().add_state(state)
        if state.event == self._until:
            raise StopScript
        return state

    def register_module(self, module: core.IRModule, state: ModuleState) -> None:
        """Associate `module`, in its current form, with `state`."""
        self._registered.append((module, tvm_ffi.structural_hash(module), state))

    def find_state(self, module: core.IRModule) -> ModuleState | None:
        """Return the state registered for `module`, or None if there is none or it was mutated."""
        digest = tvm_ffi.structural_hash(module)
        matches = (
            state
            for registered, registered_hash, state in self._registered
            if registered.same_as(module) and registered_hash == digest
        )
        return next(matches, None)

    def apply_passes(
        self, program: Any, steps: Sequence[AppliedPass], **changes: Any
    ) -> ModuleState:
        """Record that `steps` are applied to `program`, in the current PassContext and target."""
        module, event = as_module(program), self.create_event()
        previous = self.find_state(module) or ModuleState(event, module.clone())
        changes = {
            "contexts": (*previous.contexts, core.PassContext.current()),
            "target": get_current_target() or previous.target,
            **{name: value for name, value in changes.items() if value is not None},
        }
        return self.add_successor(
            previous, steps, event=event, result=module, call_ids=(), **changes
        )
