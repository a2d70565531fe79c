"""Tracks which passes a script applies to which module.

The static importer reports the calls that it finds in the script's syntax tree. The dynamic
importer reports the calls that it intercepts while the script runs.
"""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from tvmbench.model.captured import strip_default_passes

# After one of these, a variant's pipeline can no longer be applied to the module.
_LOWERING_PASSES = "VMShapeLower", "AttachGlobalSymbol"


def is_literal(value: Any) -> bool:
    """Return whether `repr(value)` is a Python literal that evaluates to `value`."""
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, TypeError):
        return False


def format_pass_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Format an entry of a case's `passes`. Return None if an argument is not a literal."""
    arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    return f"{name}({', '.join(arguments)})" if is_literal((args, kwargs)) else None


@dataclass(frozen=True)
class AppliedPass:
    text: str | None
    """The call that creates the pass. None if `format_pass_call` cannot format it."""
    transform: Any = None
    """TVM's pass object. None in the static importer."""
    is_default_pipeline: bool = False


@dataclass(eq=False, kw_only=True)
class PassHistory:
    """The passes applied to a module so far. A subclass adds the identity of the module."""

    steps: tuple[AppliedPass, ...] = ()
    has_successor: bool = False
    """Whether the script went on to transform or compile the module."""

    def format_passes(self) -> list[str] | None:
        """Return the `passes` of a case, or None if the case needs a `pipeline` instead.

        Trailing default passes and pipelines are omitted, because every variant applies them.
        """
        steps = list(self.steps)
        while steps and steps[-1].is_default_pipeline:
            steps.pop()
        texts = [step.text for step in steps if step.text]
        is_lowered = any(text.startswith(_LOWERING_PASSES) for text in texts)
        return None if is_lowered or len(texts) < len(steps) else strip_default_passes(texts)


State = TypeVar("State", bound=PassHistory)


class PassTracker(Generic[State]):
    """Records one state for each application of passes and each compilation, in order."""

    def __init__(self) -> None:
        self.states: list[State] = []

    def add_state(self, state: State) -> State:
        self.states.append(state)
        return state

    def add_successor(self, previous: State, steps: Sequence[AppliedPass], **changes: Any) -> State:
        """Add a copy of `previous` with `steps` appended and the fields in `changes` replaced."""
        previous.has_successor = True
        steps = (*previous.steps, *steps)
        return self.add_state(replace(previous, steps=steps, has_successor=False, **changes))

    def list_final_states(self, is_expected: Callable[[State], bool]) -> list[State]:
        """Return the states without a successor, which are the script's programs.

        A state for which `is_expected` is true is a test's expected module. Such states are
        returned only if no other final state exists.
        """
        final_states = [state for state in self.states if not state.has_successor]
        return [state for state in final_states if not is_expected(state)] or final_states
