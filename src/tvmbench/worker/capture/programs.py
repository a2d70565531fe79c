"""Selects the programs to import from the module states of a script run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tvmbench.model.captured import EXPECTED_NAME
from tvmbench.worker.build.user_module import as_module
from tvmbench.worker.capture.module_tracking import ModuleState
from tvmbench.worker.capture.script_run import MODULE_KINDS, ScriptRun


def _iter_modules(run: ScriptRun) -> Iterator[tuple[str, Any]]:
    for scope in run.scopes:
        for name, value in scope.items():
            if isinstance(value, MODULE_KINDS) and getattr(value, "functions", True):
                yield name, as_module(value)


def list_defined_modules(run: ScriptRun) -> list[ModuleState]:
    """Return a state for each module variable, preferring names not matching `EXPECTED_NAME`."""
    named_modules = list(_iter_modules(run))
    under_test = [module for name, module in named_modules if not EXPECTED_NAME.search(name)]
    modules = under_test or [module for _, module in named_modules]
    return [ModuleState((0, index), module, module) for index, module in enumerate(modules)]


def _is_expected(run: ScriptRun, state: ModuleState) -> bool:
    """Return whether the script refers to `state.root` only by names like `Expected`."""
    bodies = (
        [function.body for function in state.root.functions.values()]
        if state.root is not None
        else []
    )
    names = [
        name
        for name, module in _iter_modules(run)
        if any(any(map(function.body.same_as, bodies)) for function in module.functions.values())
        if not run.tracker.find_state(module)
    ]
    return (
        bool(names)
        and state.model is None
        and not state.conversion
        and all(map(EXPECTED_NAME.search, names))
    )


def list_programs(run: ScriptRun) -> list[ModuleState]:
    """Return the final module states, or the defined modules if no pass or compiler was called."""
    programs = run.tracker.list_final_states(lambda state: _is_expected(run, state))
    programs = programs or list_defined_modules(run)
    uncalled = [state for state in programs if state.arguments is None]
    programs += [
        replace(state, arguments=call.arguments)
        for call in run.implicit_vm_calls
        for state in uncalled
    ]
    return list(map(resolve_entry, programs))


def resolve_entry(state: ModuleState) -> ModuleState:
    """Return `state`, with `result` as its `root` if a pass generated the entry function."""
    if state.entry and state.root is not None and state.entry not in state.root:
        if state.result is not None and state.entry in state.result:
            return replace(state, root=state.result, steps=(), model=None, conversion=None)
        return replace(state, entry=None)
    return state
