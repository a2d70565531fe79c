"""The scheduling decisions whose defaults `tvmbench tune` can override."""

import contextlib
import contextvars
from collections.abc import Generator, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")
_Tuning = tuple[Mapping[str, str], dict[str, list[str]]]
_tuning: contextvars.ContextVar[_Tuning] = contextvars.ContextVar("tuning")


@contextlib.contextmanager
def tuning(best_options: Mapping[str, str]) -> Generator[dict[str, list[str]]]:
    """Make `choose` return `best_options[name]` for each decision inside the context.

    Yield a dict that collects the available options of each decision, by name.
    """
    decisions: dict[str, list[str]] = {}
    token = _tuning.set((best_options, decisions))
    try:
        yield decisions
    finally:
        _tuning.reset(token)


def choose(name: str, default: T, alternatives: Iterable[T]) -> T:
    """Return the option recorded for the decision `name`, or else `default`.

    `name` identifies the kernel and the decision. A recorded option is ignored unless it is
    `default` or one of `alternatives`.
    """
    best_options, decisions = _tuning.get(({}, {}))
    options = {str(option): option for option in (default, *alternatives)}
    if len(options) > 1:
        decisions[name] = list(options)
    return options.get(best_options.get(name, ""), default)
